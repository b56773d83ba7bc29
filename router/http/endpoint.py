"""What happens around every handler: the key, errors, metrics and the log.

This is a bare ASGI application, since each layer of middleware is a call for every token.
"""

import asyncio
import logging
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from protocol.errors import RequestError
from protocol.logs import log_event
from router.http.context import Call, client_gone
from router.http.reply_format import error_body
from router.http.responses import ErrorFormat, error_response, send_response
from router.observability.request_log import Records
from router.tenants.directory import Directory

# Returns None if it has sent the response itself.
Handler = Callable[[Call], Awaitable[Response | None]]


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
    def __init__(self, operation: Operation, directory: Directory, records: Records) -> None:
        self._operation = operation
        self._route = operation.template
        self._methods = ("GET", "HEAD") if operation.method == "GET" else ("POST",)
        self._directory = directory
        self._records = records

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = Call(scope, receive, send)
        try:
            if (response := await self._respond(call)) is not None:
                await send_response(call, response)
        except asyncio.CancelledError:
            # This is how Serve tells of a disconnect.
            call.error = call.error or client_gone()
            raise
        finally:
            # Probes, scrapes and an open status page would drown the rest.
            access = self._operation.access
            if access == "tenant" or (access == "admin" and call.error):
                self._records.add(call, self._route)
            if call.reply is not None:
                call.reply.close()

    async def _respond(self, call: Call) -> Response | None:
        operation = self._operation
        try:
            if call.method not in self._methods:
                raise RequestError(f"this route takes {operation.method}", status=405)
            if operation.access != "anyone":
                call.tenant = self._directory.authenticate(call.header(b"authorization"))
                call.tenant_name = call.tenant.name
                if operation.access == "admin" and not call.tenant.admin:
                    raise RequestError("this needs an admin's key", status=403, code="not_admin")
            return await operation.handler(call)
        except RequestError as error:
            call.error = forget_frames(error)
        except Exception as error:
            call.error = internal_error(error, call)
        if call.responding:
            return None
        response = error_response(call.error, operation.error_format)
        if call.error.status == 405:
            response.headers["allow"] = ", ".join(self._methods)
        return response


def forget_frames(error: RequestError) -> RequestError:
    """Its traceback is part of a cycle, which would keep the body until a full collection."""
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return error


def internal_error(error: Exception, call: Call) -> RequestError:
    """Logs where it happened, but not its message, which may quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    fields = {"request_id": call.request_id, "type": type(error).__name__, "traceback": frames}
    log_event(logging.ERROR, "internal error", fields)
    error.__traceback__ = None
    return RequestError("internal error", status=500)
