"""Why a model does not get the engine that was meant for it."""


class CompileError(Exception):
    pass


class CompileTimeoutError(CompileError):
    pass


def first_line(error: BaseException) -> str:
    line = str(error).strip().partition("\n")[0][:300]
    return line if isinstance(error, CompileError) else f"{type(error).__name__}: {line}"


class UnusualModelError(Exception):
    """The model does not take the usual inputs, or gives no named outputs, so that only its own pipeline can run it."""
