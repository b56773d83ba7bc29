"""Turns a library's exceptions into text for messages and logs."""


def root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__
