"""The life of a request that has a body: admitted, read, prepared, and perhaps generated."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from starlette.responses import Response

from protocol.errors import RequestError
from router.generation.budget import Budget, Claim
from router.generation.threads import PreprocessingThreads
from router.http.body import MAX_ARRIVING_BYTES, read_body
from router.http.context import RequestContext
from router.http.endpoint import Handler
from router.http.reply_format import ReplyFormat
from router.http.responses import json_response, send_whole
from router.http.streaming import Outbox, ReplyWriter
from router.settings import ApiSettings
from router.text.bounded_json import Body, parse_body

B = TypeVar("B")
T = TypeVar("T")


class Handlers:
    """Makes handlers from functions of a parsed body, which block and may run in any thread.

    The body is JSON of the type `kind`. If `kind` is `bytes`, the function gets the body unparsed.
    """

    def __init__(self, settings: ApiSettings, *, is_shared: bool) -> None:
        """It `is_shared` if there are several tenants."""
        self._timeout_s = settings.client_timeout_s
        self._arriving = Budget("bodies still arriving", MAX_ARRIVING_BYTES, is_shared=is_shared)
        self._under_way = Budget(
            "requests under way (api.request_memory_mib)",
            int(settings.request_memory_mib * 2**20),
            is_shared=is_shared,
        )
        self._threads = PreprocessingThreads(is_shared=is_shared)
        self._outbox = Outbox()

    def set_shared(self, is_shared: bool) -> None:
        for budget in (self._arriving, self._under_way, self._threads.budget):
            budget.is_shared = is_shared

    def answering(self, kind: type[B], answer: Callable[[B, RequestContext], Any]) -> Handler:
        def respond(body: B, context: RequestContext, claim: Claim) -> Response:
            response = json_response(answer(body, context))
            claim.resize(len(response.body))
            return response

        async def handle(context: RequestContext, claim: Claim) -> None:
            response = await self._prepare(
                await self._read(context, kind), context, claim, kind, respond
            )
            await send_whole(context, response, self._timeout_s)

        return partial(self._admit, handle)

    def generating(
        self, kind: type[B], prepare: Callable[[B, RequestContext, Claim], ReplyFormat]
    ) -> Handler:
        async def handle(context: RequestContext, claim: Claim) -> None:
            body = await self._read(context, kind)
            reply_format = await self._prepare(body, context, claim, kind, prepare)
            if not reply_format.generation.dispatcher.workers:
                # The model may be asleep, and preparing had to assume that its engine has every
                # feature. If that proves wrong, prepare again for the worker that has woken.
                try:
                    return await self._reply(context, reply_format)
                except RequestError as error:
                    if error.code != "unsupported_parameter":
                        raise
                reply_format.generation.close()
                context.generation = None
                reply_format = await self._prepare(body, context, claim, kind, prepare)
            del body
            return await self._reply(context, reply_format)

        return partial(self._admit, handle)

    async def _reply(self, context: RequestContext, reply_format: ReplyFormat) -> None:
        reply_format.traced = context.header(b"x-baton-trace") in ("1", "true")
        with reply_format.generation as generation:
            generation.arrived_s, context.generation = context.arrived_s, generation
            await ReplyWriter(context, reply_format, self._outbox, self._timeout_s).run()

    async def _admit(
        self, handle: Callable[[RequestContext, Claim], Awaitable[None]], context: RequestContext
    ) -> None:
        context.tenant.enter()
        try:
            with Claim(self._under_way, context.tenant_name) as claim:
                await handle(context, claim)
        finally:
            context.tenant.leave()

    async def _read(self, context: RequestContext, kind: type) -> Body:
        return await read_body(context, self._arriving, self._timeout_s, is_json=kind is not bytes)

    async def _prepare(
        self,
        body: Body,
        context: RequestContext,
        claim: Claim,
        kind: type[B],
        prepare: Callable[[B, RequestContext, Claim], T],
    ) -> T:
        def work() -> T:
            # A reply may keep parts of its body, such as the tools, for as long as it lasts.
            claim.resize(body.parsed_bytes)
            parsed: Any = body.data if kind is bytes else parse_body(body.data, kind)
            return prepare(parsed, context, claim)

        return await self._threads.prepare(
            work, body, context.tenant_name, context.wait_for_disconnect
        )
