"""What happens around every handler: the key, errors, metrics and the log.

This is a bare ASGI application, since each layer of middleware is a call for every token.
"""

import asyncio
import time
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from protocol.errors import RequestError
from protocol.logs import log
from router.api.call import Call
from router.api.formats import error_body
from router.api.responses import ErrorFormat, error_response
from router.metrics import Metrics, outcome_of
from router.tenants.directory import Directory
from router.tenants.usage import Usage

# Returns None if it has sent the response itself.
Handler = Callable[[Call], Awaitable[Response | None]]
_MAX_ID_CHARS = 128


@dataclass(frozen=True)
class Operation:
    method: Literal["GET", "POST"]
    path: str
    summary: str
    handler: Handler
    body: type | None = None
    access: Literal["anyone", "tenant", "admin"] = "tenant"
    error_format: ErrorFormat = error_body
    media_types: tuple[str, ...] = ("application/json",)

    @property
    def template(self) -> str:
        """The path, less Starlette's way to say that a model's name may hold slashes."""
        return self.path.replace(":path}", "}")


class Endpoint:
    def __init__(
        self, operation: Operation, directory: Directory, metrics: Metrics, *, access_log: bool
    ) -> None:
        self._operation = operation
        self._route = operation.template
        self._methods = ("GET", "HEAD") if operation.method == "GET" else ("POST",)
        self._directory = directory
        self._metrics = metrics
        self._access_log = access_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call, began_s = Call(scope, receive, send), time.monotonic()
        try:
            if (response := await self._respond(call)) is not None:
                await response(scope, receive, send)
        except asyncio.CancelledError:
            # This is how Serve tells of a disconnect.
            call.error = call.error or RequestError("the client has gone", status=499)
            raise
        finally:
            # Probes and scrapes would drown the rest.
            if self._operation.access != "anyone":
                self._record(call, time.monotonic() - began_s)

    async def _respond(self, call: Call) -> Response | None:
        operation = self._operation
        try:
            if call.method not in self._methods:
                raise RequestError(f"this route takes {operation.method}", status=405)
            if operation.access != "anyone":
                call.tenant = self._directory.authenticate(call.headers.get("authorization"))
                call.tenant_name = call.tenant.name
                if operation.access == "admin" and not call.tenant.admin:
                    raise RequestError("this needs an admin's key", status=403, code="not_admin")
            return await operation.handler(call)
        except RequestError as error:
            call.error = error
        except Exception as error:
            call.error = internal_error(error)
        if call.responding:
            return None
        response = error_response(call.error, operation.error_format)
        if call.error.status == 405:
            response.headers["allow"] = ", ".join(self._methods)
        return response

    def _record(self, call: Call, took_s: float) -> None:
        self._metrics.count_request(self._route, call.tenant_name, call.error)
        if self._access_log or (call.error and call.error.status == 500):
            used = call.usage or Usage()
            log.info(
                "%s tenant=%s outcome=%s prompt_tokens=%d completion_tokens=%d ms=%.0f id=%a",
                self._route,
                call.tenant_name,
                outcome_of(call.error),
                used.prompt_tokens,
                used.completion_tokens,
                1000 * took_s,
                # The caller's to choose, so nothing but this line depends on it.
                call.headers.get("x-request-id", "")[:_MAX_ID_CHARS],
            )


def internal_error(error: Exception) -> RequestError:
    """Logs where it happened, but not its message, which may quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("a request failed with %s:\n%s", type(error).__name__, frames)
    return RequestError("internal error", status=500)
