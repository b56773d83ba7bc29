"""A proxy that makes a real stack behave as a lesser server does."""

from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.test_utils import TestServer as Server


@asynccontextmanager
async def gateway(stack, *, refuses=(), before=None, after=None):
    """Yields its URL. `refuses` has routes and parameters; the hooks edit a completion in place."""

    async def forward(request):
        body = await request.json() if request.method == "POST" else None
        if request.path in refuses or any(map((body or {}).get, refuses)):
            return web.json_response({"error": {"message": "not supported"}}, status=400)
        is_completion = request.path == "/v1/completions"
        if is_completion and before and (response := before(body, request.headers)) is not None:
            return response
        async with stack.http.request(request.method, request.path, json=body) as response:
            answer = await response.json()
        if is_completion and after and response.ok:
            after(body, answer)
        return web.json_response(answer, status=response.status)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", forward)
    async with Server(app) as server:
        yield str(server.make_url(""))
