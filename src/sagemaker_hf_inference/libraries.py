"""The one place that sets what other libraries read from the environment, before they are imported."""

import os
import sys


def switch_off_telemetry() -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # Given a Hub model without safetensors, transformers asks a hosted service to convert it.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    # OpenVINO has no switch, but does without this package when importing it fails.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]


def configure_worker(threads: int) -> None:
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"):
        os.environ[name] = str(threads)
    # The tokenizers' own thread pool would compete with the forward pass, and does not survive a fork.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
