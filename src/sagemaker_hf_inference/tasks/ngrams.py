"""The n-gram language model beside a CTC speech model. A pipeline would often transcribe without it."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.settings import Settings

logger = logging.getLogger(__name__)


def decoder_in(folder: Path, settings: Settings) -> Any:
    """The beam search that was saved with the model, or None if there is none."""
    if not ((folder / "language_model").is_dir() and (folder / "alphabet.json").is_file()):
        return None
    if find_spec("pyctcdecode") and find_spec("kenlm"):
        from pyctcdecode import BeamSearchDecoderCTC

        return BeamSearchDecoderCTC.load_from_dir(str(folder))
    fault = (
        f"{folder} has a language model, which changes its transcripts. That needs pyctcdecode and kenlm: "
        "install them, or list them in code/requirements.txt; kenlm takes a C++ compiler."
    )
    if not settings.allow_missing_weights:
        raise StartupError(f"{fault} To transcribe without it, set SAGEMAKER_HF_ALLOW_MISSING_WEIGHTS=true.")
    logger.warning(fault)
    return None
