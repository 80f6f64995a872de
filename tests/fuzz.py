"""Fuzz one reader under atheris: python -m tests.fuzz csv -max_total_time=300. Further flags are libFuzzer's."""

import logging
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["sagemaker_hf_inference", "python_multipart", "tarfile", "zipfile"]):
    from tests.support import readers

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    target = getattr(readers, sys.argv[1])
    with tempfile.TemporaryDirectory() as corpus:
        for number, example in enumerate(readers.EXAMPLES[target]):
            Path(corpus, str(number)).write_bytes(example)
        atheris.Setup([sys.argv[0], corpus, *sys.argv[2:]], partial(readers.read_or_refuse, target))
        atheris.Fuzz()
