"""Turns a library's exceptions into text for messages and logs."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__
