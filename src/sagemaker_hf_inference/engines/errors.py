"""Why a model does not get the engine that was meant for it."""


class CompileError(Exception):
    """An engine could not be made, or failed its check. The message is a clause, for the caller's own sentence."""


class CompileTimeoutError(CompileError):
    pass


def first_line(error: BaseException) -> str:
    """An error in one short line, with its type unless it is a CompileError."""
    line = str(error).strip().partition("\n")[0][:300]
    return line if isinstance(error, CompileError) else f"{type(error).__name__}: {line}"


class UnusualModelError(Exception):
    """The model does not take the usual inputs, or gives no named outputs, so that only its own pipeline can run it."""
