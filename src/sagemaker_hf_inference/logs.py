"""One log format for the front and the workers."""

import logging
from contextvars import ContextVar
from typing import TextIO

from sagemaker_hf_inference.settings import Settings

request_id: ContextVar[str] = ContextVar("request_id", default="")

# At INFO these log every HTTP call or graph rewrite.
_TALKATIVE_LIBRARIES = (
    "httpx",
    "httpx2",
    "httpcore",
    "httpcore2",
    "urllib3",
    "botocore",
    "filelock",
    "onnxscript",
    "onnx_ir",
)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        about = f" [{request_id.get()}]" if request_id.get() else ""
        return f"{self.formatTime(record)} {record.levelname}{about} {super().format(record)}"


def configure(settings: Settings, stream: TextIO) -> None:
    handler = logging.StreamHandler(stream)
    handler.setFormatter(_Formatter())
    logging.basicConfig(handlers=[handler], level=settings.log_level, force=True)
    for name in _TALKATIVE_LIBRARIES:
        logging.getLogger(name).setLevel(logging.WARNING)
