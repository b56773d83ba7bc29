"""Errors that say whose fault they are."""


class SetupError(Exception):
    """The operator must change something before Baton can start. The message is one line."""


class RequestError(Exception):
    """A request cannot be served. The message is meant for its client."""

    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        param: str | None = None,
        code: str | None = None,
        retry_after_s: float = 1,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        # For 429 and 503.
        self.retry_after_s = retry_after_s
