"""Finds the endpoint that answers a path."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from starlette.middleware import Middleware
from starlette.routing import Route, Router, compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from protocol.errors import RequestError
from router.http.cors import allowing_origins
from router.http.endpoint import Endpoint, Operation
from router.http.reply_format import error_body
from router.http.responses import error_response
from router.observability.request_log import RequestLog
from router.tenants.directory import Directory


def routing(
    operations: Sequence[Operation],
    directory: Directory,
    request_log: RequestLog,
    cors_origins: Sequence[str] = (),
) -> Router:
    # An endpoint refuses other methods itself, unless another endpoint shares its path.
    uses = Counter(each.path for each in operations)
    routes = [
        Route(
            each.path,
            Endpoint(each, directory, request_log),
            methods=[each.method] if uses[each.path] > 1 else None,
        )
        for each in operations
    ]
    return Router(
        routes,
        redirect_slashes=False,
        default=partial(_not_found, operations),
        middleware=[Middleware(allowing_origins, cors_origins)],
    )


def post_routing(
    operations: Sequence[Operation],
    directory: Directory,
    request_log: RequestLog,
    cors_origins: Sequence[str] = (),
) -> Callable[[str], ASGIApp | None]:
    """Finds what answers a POST to a path, if it is one of ours. A fixed path takes one look-up."""
    posts = [each for each in operations if each.method == "POST"]
    fixed = {
        each.path: allowing_origins(Endpoint(each, directory, request_log), cors_origins)
        for each in posts
        if "{" not in each.path
    }
    others = [each for each in posts if each.path not in fixed]
    variable = routing(others, directory, request_log, cors_origins)
    patterns = [compile_path(each.path)[0] for each in others]

    def find(path: str) -> ASGIApp | None:
        return fixed.get(path) or (variable if any(p.match(path) for p in patterns) else None)

    return find


async def _not_found(
    operations: Sequence[Operation], scope: Scope, receive: Receive, send: Send
) -> None:
    """A path below one of a protocol's routes, such as `/v2`, gets that protocol's error."""
    if scope["type"] == "http":
        message = "there is no such route; /openapi.json lists them, and /status is the status page"
        error = RequestError(message, status=404)
        above = (e.error_format for e in operations if scope["path"].startswith(f"{e.path}/"))
        await error_response(error, next(above, error_body))(scope, receive, send)
