"""The HTTP routes."""

import random
import time

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from protocol.errors import RequestError
from protocol.tokens import order_tokens
from protocol.worker_pb2 import WorkOrder
from router.api.bodies import Body, ChatBody, CompletionBody, parse_body
from router.api.formats import ChatFormat, CompletionFormat, ReplyFormat
from router.api.orders import OrderBuilder
from router.api.responses import GenerationResponse, error_response, json_response
from router.api.status import StatusRoutes
from router.dispatcher import Dispatcher
from router.generation import Generation
from router.settings import RouterSpec
from router.text.codec import Codec
from router.text.detokenizer import Detokenizer
from router.text.stop_strings import StopStrings

# A million tokens of escaped text fit.
MAX_BODY_BYTES = 16 << 20
# Enough of a prompt to tell whether its continuation starts with a space.
_CONTEXT_TOKENS = 8


class Api:
    def __init__(
        self,
        spec: RouterSpec,
        codec: Codec,
        dispatcher: Dispatcher,
        status: StatusRoutes,
    ) -> None:
        self._spec = spec
        self._codec = codec
        self._dispatcher = dispatcher
        self._orders = OrderBuilder(codec, spec.max_context_tokens, random.Random())
        self._started_at = int(time.time())
        self.app = Starlette(
            routes=[
                Route("/v1/chat/completions", self._chat, methods=["POST"]),
                Route("/v1/completions", self._complete, methods=["POST"]),
                Route("/v1/models", self._models),
                Route("/v1/cluster", status.cluster),
                Route("/health", status.health),
                Route("/ready", status.ready),
            ],
            exception_handlers=dict.fromkeys(
                (RequestError, HTTPException, ClientDisconnect, Exception), _on_error
            ),
        )

    async def _chat(self, request: Request) -> Response:
        body = parse_body(await _read_body(request), ChatBody)
        adapter = self._adapter(body.model)
        order = await self._orders.for_chat(body)
        order.adapter = adapter
        return self._generate(request, body, order, ChatFormat, context=[])

    async def _complete(self, request: Request) -> Response:
        body = parse_body(await _read_body(request), CompletionBody)
        adapter = self._adapter(body.model)
        order = await self._orders.for_completion(body)
        order.adapter = adapter
        context = order_tokens(order)[-_CONTEXT_TOKENS:].tolist()
        return self._generate(request, body, order, CompletionFormat, context)

    def _generate(
        self,
        request: Request,
        body: Body,
        order: WorkOrder,
        format_type: type[ReplyFormat],
        context: list[int],
    ) -> Response:
        detokenizer = Detokenizer(self._codec.tokenizer, context)
        generation = Generation(
            self._dispatcher, order, detokenizer, StopStrings(body.stop_strings)
        )
        reply_format = format_type(
            generation.job,
            self._codec,
            order.adapter or self._spec.served_name,
            trace=request.headers.get("x-baton-trace") in ("1", "true"),
        )
        return GenerationResponse(generation, reply_format, body)

    def _adapter(self, model: str | None) -> str:
        """The adapter that a request's `model` names; empty for the model itself."""
        if not model or model == self._spec.served_name:
            return ""
        if model in (names := self._model_names()):
            return model
        message = f"the model {model[:200]!r} is not served here; there is {', '.join(names)}"
        raise RequestError(message, status=404, param="model", code="model_not_found")

    def _model_names(self) -> list[str]:
        workers = self._dispatcher.workers.values()
        adapters = {name for worker in workers for name in worker.hello.adapters}
        return [self._spec.served_name, *sorted(adapters)]

    async def _models(self, _request: Request) -> Response:
        model = {
            "object": "model",
            "created": self._started_at,
            "owned_by": "baton",
            "max_model_len": self._spec.max_context_tokens,
        }
        models = [{"id": name, **model} for name in self._model_names()]
        return json_response({"object": "list", "data": models})


async def _read_body(request: Request) -> bytes:
    too_large = RequestError(f"the body is over {MAX_BODY_BYTES >> 20} MiB", status=413)
    stated = request.headers.get("content-length", "")
    if stated.isdecimal() and int(stated) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


async def _on_error(_request: Request, error: Exception) -> Response:
    match error:
        case RequestError():
            return error_response(error)
        case HTTPException():
            response = error_response(RequestError(error.detail, status=error.status_code))
            response.headers.update(error.headers or {})
            return response
        case ClientDisconnect():
            return error_response(RequestError("the body was cut short"))
        case _:
            return error_response(RequestError("internal error", status=500))
