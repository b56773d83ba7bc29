"""The life of a request that has a body: admitted, read, prepared, and perhaps generated."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.responses import Response

from router.api.call import Call
from router.api.delivery import Delivery
from router.api.endpoint import Handler
from router.api.formats import ReplyFormat
from router.api.reading import parse_body, read_body
from router.api.responses import json_response
from router.api.settings import ApiSettings

# About 2 ms of tokenising; more would show as a gap in other streams.
_MAX_INLINE_BYTES = 2048
# Larger bodies take turns in a thread of their own. That bounds the memory of tokenising them, and
# an ordinary prompt never waits behind one.
_MAX_ORDINARY_BYTES = 256 << 10

B = TypeVar("B")
T = TypeVar("T")


class Serving:
    """Makes handlers from functions of a parsed body, which block and may run in any thread."""

    def __init__(self, settings: ApiSettings) -> None:
        self._timeout_s = settings.client_timeout_s
        self._ordinary = ThreadPoolExecutor(4, "prepare")
        self._large = ThreadPoolExecutor(1, "prepare-large")

    def answering(self, kind: type[B], answer: Callable[[B], Any]) -> Handler:
        async def handle(call: Call) -> Response:
            call.tenant.enter()
            try:
                return await self._prepare(call, kind, lambda body, _: json_response(answer(body)))
            finally:
                call.tenant.leave()

        return handle

    def generating(self, kind: type[B], prepare: Callable[[B, Call], ReplyFormat]) -> Handler:
        async def handle(call: Call) -> None:
            tenant = call.tenant
            tenant.enter()
            try:
                reply_format = await self._prepare(call, kind, prepare)
                reply_format.traced = call.headers.get("x-baton-trace") in ("1", "true")
                reply = reply_format.reply
                tenant.reserve(reply.prompt_tokens)
                try:
                    await Delivery(call, reply_format, self._timeout_s).run()
                finally:
                    call.usage = reply.usage()
                    tenant.settle(reply.prompt_tokens, call.usage)
            finally:
                tenant.leave()

        return handle

    async def _prepare(self, call: Call, kind: type[B], prepare: Callable[[B, Call], T]) -> T:
        data = await read_body(call, self._timeout_s)

        def work() -> T:
            return prepare(parse_body(data, kind), call)

        if len(data) <= _MAX_INLINE_BYTES:
            return work()
        threads = self._ordinary if len(data) <= _MAX_ORDINARY_BYTES else self._large
        return await asyncio.get_running_loop().run_in_executor(threads, work)
