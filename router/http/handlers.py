"""The life of a request that has a body: admitted, read, prepared, and perhaps generated."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from starlette.responses import Response

from protocol.errors import RequestError
from router.api.settings import ApiSettings
from router.generation.budget import Budget, Claim
from router.generation.threads import Preparer
from router.http.body import MAX_ARRIVING_BYTES, parse_body, read_body
from router.http.context import Call
from router.http.endpoint import Handler
from router.http.reply_format import ReplyFormat
from router.http.responses import json_response, send_whole
from router.http.streaming import Delivery, Outbox

B = TypeVar("B")
T = TypeVar("T")


class Serving:
    """Makes handlers from functions of a parsed body, which block and may run in any thread."""

    def __init__(self, settings: ApiSettings, *, is_shared: bool) -> None:
        """It `is_shared` if there are several tenants."""
        self._timeout_s = settings.client_timeout_s
        self._arriving = Budget("bodies still arriving", MAX_ARRIVING_BYTES, is_shared=is_shared)
        self._under_way = Budget(
            "requests under way (api.request_memory_mib)",
            int(settings.request_memory_mib * 2**20),
            is_shared=is_shared,
        )
        self._preparer = Preparer(is_shared=is_shared)
        self._outbox = Outbox()

    def answering(self, kind: type[B], answer: Callable[[B], Any]) -> Handler:
        def respond(body: B, _call: Call, claim: Claim) -> Response:
            response = json_response(answer(body))
            claim.resize(len(response.body))
            return response

        async def handle(call: Call, claim: Claim) -> None:
            await send_whole(call, await self._prepare(call, claim, kind, respond), self._timeout_s)

        return partial(self._admit, handle)

    def generating(
        self, kind: type[B], prepare: Callable[[B, Call, Claim], ReplyFormat]
    ) -> Handler:
        async def handle(call: Call, claim: Claim) -> None:
            reply_format = await self._prepare(call, claim, kind, prepare)
            reply_format.traced = call.header(b"x-baton-trace") in ("1", "true")
            reply = reply_format.reply
            try:
                call.tenant.reserve(reply.prompt_tokens)
            except RequestError:
                reply.close()
                raise
            call.reply = reply
            try:
                await Delivery(call, reply_format, self._outbox, self._timeout_s).run()
            finally:
                call.usage = reply.usage()
                call.tenant.settle(reply.prompt_tokens, call.usage)

        return partial(self._admit, handle)

    async def _admit(self, handle: Callable[[Call, Claim], Awaitable[None]], call: Call) -> None:
        call.tenant.enter()
        try:
            with Claim(self._under_way, call.tenant_name) as claim:
                await handle(call, claim)
        finally:
            call.tenant.leave()

    async def _prepare(
        self, call: Call, claim: Claim, kind: type[B], prepare: Callable[[B, Call, Claim], T]
    ) -> T:
        body = await read_body(call, self._arriving, self._timeout_s)

        def work() -> T:
            # A reply may keep parts of its body, such as the tools, for as long as it lasts.
            claim.resize(body.parsed_bytes)
            return prepare(parse_body(body.data, kind), call, claim)

        return await self._preparer.prepare(work, body, call.tenant_name, call.wait_for_disconnect)
