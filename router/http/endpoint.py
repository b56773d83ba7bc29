"""What happens around every handler: the key, errors, metrics and the log.

This is a bare ASGI application, since each layer of middleware is a call for every token.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from protocol.errors import RequestError
from protocol.logs import log_internal_error
from router.dispatch import refusals
from router.generation.errors import client_gone
from router.http.context import RequestContext
from router.http.reply_format import error_body
from router.http.responses import ErrorFormat, error_response, send_response
from router.observability.request_log import RequestLog
from router.tenants.directory import Directory

# Returns None if it has sent the response itself.
Handler = Callable[[RequestContext], Awaitable[Response | None]]
# The media types of a route whose reply can be whole or streamed.
JSON_OR_EVENTS = ("application/json", "text/event-stream")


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
    def __init__(self, operation: Operation, directory: Directory, request_log: RequestLog) -> None:
        self._operation = operation
        self._route = operation.template
        self._methods = ("GET", "HEAD") if operation.method == "GET" else ("POST",)
        self._directory = directory
        self._request_log = request_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = RequestContext(scope, receive, send)
        try:
            if (response := await self._respond(context)) is not None:
                await send_response(context, response)
        except asyncio.CancelledError:
            # This is how Serve tells of a disconnect.
            context.error = context.error or client_gone()
            raise
        finally:
            # Probes, scrapes and an open status page would drown the rest.
            access = self._operation.access
            if access == "tenant" or (access == "admin" and context.error):
                self._request_log.add(context, self._route)
            if context.generation is not None:
                context.generation.close()

    async def _respond(self, context: RequestContext) -> Response | None:
        operation = self._operation
        try:
            if context.method not in self._methods:
                raise RequestError(f"this route takes {operation.method}", status=405)
            if operation.access != "anyone":
                try:
                    context.tenant = self._directory.authenticate(context.header(b"authorization"))
                except RequestError:
                    # Anthropic's clients send the key in this header, and some fill in both.
                    if (key := context.header(b"x-api-key")) is None:
                        raise
                    context.tenant = self._directory.tenant_of(key)
                context.tenant_name = context.tenant.name
                if operation.access == "admin":
                    _check_admin(context)
            return await operation.handler(context)
        except RequestError as error:
            context.error = forget_frames(error)
        except Exception as error:
            context.error = internal_error(error, context)
        if context.responding:
            return None
        response = error_response(context.error, operation.error_format)
        if context.error.status == 405:
            response.headers["allow"] = ", ".join(self._methods)
        return response


def _check_admin(context: RequestContext) -> None:
    if not context.tenant.admin:
        raise RequestError("this needs an admin's key", status=403, code="not_admin")
    # Any web page can make a browser send a POST, and `api.cors_origins` is not about these routes.
    host, origin = context.header(b"host") or "", context.header(b"origin")
    if origin is not None and origin.partition("://")[2].lower() != host.lower():
        message = "an admin route cannot be called from another web origin"
        raise RequestError(message, status=403, code="forbidden")


def forget_frames(error: RequestError) -> RequestError:
    """Its traceback is part of a cycle, which would keep the body until a full collection."""
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return error


def internal_error(error: Exception, context: RequestContext) -> RequestError:
    """Logs the exception, and returns the error that the client is to see in its place."""
    log_internal_error(error, request_id=context.request_id)
    error.__traceback__ = None
    return refusals.internal_error()
