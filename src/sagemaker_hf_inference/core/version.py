"""This release's name and version."""

import functools
from importlib import metadata

DISTRIBUTION = "sagemaker-hf-inference"


@functools.cache
def own_version() -> str:
    return metadata.version(DISTRIBUTION)
