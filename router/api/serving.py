"""The life of a request that has a body: admitted, read, prepared, and perhaps generated."""

from collections.abc import Callable
from typing import Any, TypeVar

from starlette.responses import Response

from router.api.call import Call
from router.api.delivery import Delivery, Outbox
from router.api.endpoint import Handler
from router.api.formats import ReplyFormat
from router.api.preparing import Preparer
from router.api.reading import parse_body, read_body
from router.api.responses import json_response
from router.api.settings import ApiSettings

B = TypeVar("B")
T = TypeVar("T")


class Serving:
    """Makes handlers from functions of a parsed body, which block and may run in any thread."""

    def __init__(self, settings: ApiSettings) -> None:
        self._timeout_s = settings.client_timeout_s
        self._preparer = Preparer()
        self._outbox = Outbox()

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
                reply_format.traced = call.header(b"x-baton-trace") in ("1", "true")
                reply = reply_format.reply
                tenant.reserve(reply.prompt_tokens)
                call.reply = reply
                try:
                    await Delivery(call, reply_format, self._outbox, self._timeout_s).run()
                finally:
                    call.usage = reply.usage()
                    tenant.settle(reply.prompt_tokens, call.usage)
            finally:
                tenant.leave()

        return handle

    async def _prepare(self, call: Call, kind: type[B], prepare: Callable[[B, Call], T]) -> T:
        body = await read_body(call, self._timeout_s)
        return await self._preparer.try_inline(
            lambda: prepare(parse_body(body.data, kind), call), body, call.tenant_name
        )
