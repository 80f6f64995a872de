"""Our errors, and the one place where an exception's type decides its HTTP status."""

import errno
import sys


class InferenceError(Exception):
    """Raise this in a hook to answer one request with `message` and the HTTP `status`."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.message = message
        self.status = status


class StartupError(Exception):
    """The model cannot be served. The message says what to change, so no traceback goes with it."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class AwsError(Exception):
    """A deployment, deletion or batch job did not succeed. The message says why."""


class MissingExtraError(StartupError):
    def __init__(self, purpose: str, extra: str) -> None:
        super().__init__(
            f"{purpose} needs the '{extra}' extra. Add it with `pip install \".[{extra}]\"` "
            "in your checkout of sagemaker-hf-inference."
        )


_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)
_OUT_OF_MEMORY_TYPES = {"MemoryError", "OutOfMemoryError", "ResourceExhaustedError"}
# torch's CPU allocator and ONNX Runtime raise general errors, which only their text sets apart.
_OUT_OF_MEMORY_PHRASES = ("can't allocate memory", "Failed to allocate memory", "bad_alloc", "CUDA out of memory")


def is_out_of_memory(error: BaseException) -> bool:
    if any(kind.__name__ in _OUT_OF_MEMORY_TYPES for kind in type(error).__mro__):
        return True
    return not isinstance(error, ValueError | LookupError) and any(p in str(error) for p in _OUT_OF_MEMORY_PHRASES)


def is_disk_error(error: BaseException) -> bool:
    """Whether a file could not be written for lack of room or rights. Network errors are OSErrors too."""
    return isinstance(error, OSError) and error.errno in _DISK_ERRORS


def classify(error: BaseException, step: str, *, reads_body: bool = False) -> InferenceError:
    """Say what a caller is told about an exception from `step`. Whatever reads the body can only blame the body."""
    own = _with_own_status(error)
    if own is not None:
        valid = isinstance(own.status, int) and 200 <= own.status <= 599
        return InferenceError(str(own.message), own.status if valid else 500)
    if is_out_of_memory(error):
        return InferenceError(f"{step} ran out of memory. Send less at a time, or use a larger instance.", 507)
    if isinstance(error, KeyError):
        return InferenceError(f"{step} looked for the key {error}, which is missing.")
    if isinstance(error, TypeError | IndexError):  # Python's own words say little without where they come from
        return InferenceError(f"{step} raised {type(error).__name__}: {error}")
    if reads_body or isinstance(error, ValueError | LookupError) or type(error) is Exception:
        return InferenceError(str(error) or f"{step} raised {type(error).__name__}.")
    return InferenceError(f"{step} raised {type(error).__name__}. The server's log has the traceback.", 500)


def _with_own_status(error: BaseException) -> InferenceError | None:
    if isinstance(error, InferenceError):
        return error
    # A script that raises another package's error has imported that package, so we need not.
    for server in filter(None, map(sys.modules.get, ["mms.service", "ts.utils.util"])):
        if isinstance(error, server.PredictionException):
            return InferenceError(error.message, error.error_code)
    toolkit = sys.modules.get("sagemaker_inference.errors")
    if toolkit and isinstance(error, toolkit.BaseInferenceToolkitError):
        return InferenceError(error.message, error.status_code)
    if toolkit and isinstance(error, toolkit.UnsupportedFormatError):
        return InferenceError(" ".join(str(error).split()), 415)
    return None
