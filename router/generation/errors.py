"""Errors that several stages of a request raise."""

from protocol.errors import RequestError


def unsupported(param: str, advice: str = "") -> RequestError:
    message = f"{param} is not supported{advice}"
    return RequestError(message, param=param, code="unsupported_parameter")


def client_gone() -> RequestError:
    return RequestError("the client has gone", status=499)
