"""Our errors, and the one place where an exception's type decides its HTTP status."""

import dis
import errno
import sys
from types import TracebackType


class InferenceError(Exception):
    """Raise this in a hook to answer one request with `message` and the HTTP `status`."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.message = message
        self.status = status


class InputError(InferenceError, ValueError):
    """An engine cannot take these inputs. A script that calls the model can catch it as a ValueError."""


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
            f"{purpose} needs the '{extra}' extra. Install sagemaker-hf-inference again with [{extra}] after its name "
            f'or path, as in `pip install ".[{extra}]"` in a checkout.'
        )


_VALIDATING_LIBRARIES = ("transformers.", "diffusers.", "pandas.", "sagemaker_hf_inference.tasks.restored.")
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
    """What a caller is told about an exception from the user's code in `step`. What reads the body blames the body."""
    if known := _with_own_status(error) or _as_out_of_memory(error, step):
        return known
    if isinstance(error, KeyError):
        return InferenceError(f"{step} looked for the key {error}, which is missing.")
    if isinstance(error, TypeError | IndexError):  # Python's own words say little without where they come from
        return InferenceError(f"{step} raised {type(error).__name__}: {error}")
    if reads_body or isinstance(error, ValueError | LookupError) or type(error) is Exception:
        return InferenceError(str(error) or f"{step} raised {type(error).__name__}.")
    return _unforeseen(error, step)


def classify_default(error: BaseException, step: str) -> InferenceError:
    """Like `classify`, for a default step. Those check a request first, so the unforeseen is our fault."""
    if known := _with_own_status(error) or _as_out_of_memory(error, step):
        return known
    return InferenceError(str(error)) if _is_refusal(error) else _unforeseen(error, step)


def raised_in(error: BaseException) -> str:
    """The name of the module whose code raised `error`."""
    last = _last_entry(error)
    return last.tb_frame.f_globals.get("__name__", "") if last else ""


def _is_refusal(error: BaseException) -> bool:
    """Whether a pipeline or a chat template refused a request on purpose, as for options that conflict."""
    module, last = raised_in(error), _last_entry(error)
    if last and (module.startswith("jinja2") or last.tb_frame.f_code.co_filename == "<template>"):
        return "TemplateSyntaxError" not in type(error).__name__
    is_deliberate = last is not None and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    is_verdict = isinstance(error, ValueError) or type(error).__name__ in ("TemplateError", "PipelineException")
    return is_deliberate and is_verdict and module.startswith(_VALIDATING_LIBRARIES)


def _last_entry(error: BaseException) -> TracebackType | None:
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    return entry


def _as_out_of_memory(error: BaseException, step: str) -> InferenceError | None:
    advice = "Send less at a time, or use a larger instance."
    return InferenceError(f"{step} ran out of memory. {advice}", 507) if is_out_of_memory(error) else None


def _unforeseen(error: BaseException, step: str) -> InferenceError:
    return InferenceError(f"{step} raised {type(error).__name__}. The server's log has the traceback.", 500)


def _with_own_status(error: BaseException) -> InferenceError | None:
    if (own := _own_error(error)) is None:
        return None
    valid = isinstance(own.status, int) and 200 <= own.status <= 599
    return InferenceError(str(own.message), own.status if valid else 500)


def _own_error(error: BaseException) -> InferenceError | None:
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
