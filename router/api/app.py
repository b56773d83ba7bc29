"""The HTTP routes."""

from collections.abc import Callable, Sequence
from functools import partial

from starlette.responses import Response
from starlette.routing import Route, Router, compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from protocol.errors import RequestError
from router.api.admin.monitoring import MonitoringRoutes
from router.api.admin.status import StatusRoutes
from router.api.openai.formats import ChatFormat, CompletionFormat
from router.api.openai.tokenize import DetokenizeBody, TokenizeBody, Tokenizing
from router.api.openapi import openapi_document
from router.api.responses.body import ResponsesBody
from router.api.responses.reply import ResponsesFormat, rename_for_responses
from router.api.triton.routes import TritonRoutes
from router.dispatch.dispatcher import Dispatcher
from router.generation.budget import Claim
from router.generation.catalog import Catalog
from router.generation.preprocessor import Preprocessor
from router.generation.request import ChatRequest, CompletionRequest
from router.http.context import RequestContext
from router.http.endpoint import Endpoint, Operation
from router.http.handlers import Handlers
from router.http.responses import error_response, json_response
from router.observability.metrics.counts import Counts
from router.observability.request_log import RequestLog
from router.settings import RouterSpec
from router.tenants.directory import Directory
from router.text.codec import Codec


class Api:
    def __init__(
        self,
        spec: RouterSpec,
        codec: Codec,
        dispatcher: Dispatcher,
        counts: Counts,
        status: StatusRoutes,
        monitoring: MonitoringRoutes,
    ) -> None:
        self._catalog = Catalog(spec, dispatcher)
        self._preprocessor = Preprocessor(spec, codec, self._catalog, dispatcher, counts)
        self._handlers = Handlers(spec.api, is_shared=len(spec.tenants) > 1)
        tokenizing = Tokenizing(codec, self._catalog, self._preprocessor, spec.max_context_tokens)
        # Tried in order, so the busiest go first.
        self.operations = [
            *self._openai_operations(),
            *TritonRoutes(self._catalog, self._preprocessor, self._handlers, status).operations(),
            *self._token_operations(tokenizing),
            *self._own_operations(status),
            *monitoring.operations(),
        ]
        self._document = openapi_document(self.operations)

    def _openai_operations(self) -> list[Operation]:
        post = partial(Operation, "POST", media_types=("application/json", "text/event-stream"))
        chat = self._handlers.generating(ChatRequest, self._chat)
        complete = self._handlers.generating(CompletionRequest, self._complete)
        respond = self._handlers.generating(ResponsesBody, self._respond)
        return [
            post("/v1/chat/completions", "Answer a conversation", chat, ChatRequest),
            post("/v1/completions", "Complete a text", complete, CompletionRequest),
            post("/v1/responses", "Answer, as the Responses API does", respond, ResponsesBody),
            Operation("GET", "/v1/models", "List the models", self._models),
            Operation("GET", "/v1/models/{id:path}", "Describe a model", self._model),
        ]

    def _token_operations(self, tokenizing: Tokenizing) -> list[Operation]:
        tokenize = self._handlers.answering(TokenizeBody, tokenizing.tokenize)
        detokenize = self._handlers.answering(DetokenizeBody, tokenizing.detokenize)
        return [
            Operation("POST", "/tokenize", "Text or messages to tokens", tokenize, TokenizeBody),
            Operation("POST", "/detokenize", "Tokens to text", detokenize, DetokenizeBody),
        ]

    def _own_operations(self, status: StatusRoutes) -> list[Operation]:
        get = partial(Operation, "GET", access="anyone")
        return [
            get("/health", "Whether the router lives", status.health),
            get("/ready", "Whether requests can be served", status.ready),
            get("/v1/cluster", "The routers and workers", status.cluster, access="admin"),
            get("/openapi.json", "This document", self._openapi),
        ]

    def _chat(self, body: ChatRequest, context: RequestContext, claim: Claim) -> ChatFormat:
        return ChatFormat(self._preprocessor.chat(body, context.tenant, claim), body)

    def _complete(
        self, body: CompletionRequest, context: RequestContext, claim: Claim
    ) -> CompletionFormat:
        return CompletionFormat(self._preprocessor.completion(body, context.tenant, claim), body)

    def _respond(
        self, body: ResponsesBody, context: RequestContext, claim: Claim
    ) -> ResponsesFormat:
        try:
            return ResponsesFormat(
                self._preprocessor.chat(body.as_chat(), context.tenant, claim), body
            )
        except RequestError as error:
            rename_for_responses(error)
            raise

    async def _models(self, _context: RequestContext) -> Response:
        models = list(map(self._catalog.describe, self._catalog.names()))
        return json_response({"object": "list", "data": models})

    async def _model(self, context: RequestContext) -> Response:
        return json_response(self._catalog.describe(context.path_params["id"]))

    async def _openapi(self, _context: RequestContext) -> Response:
        return json_response(self._document)


def routing(
    operations: Sequence[Operation], directory: Directory, request_log: RequestLog
) -> Router:
    routes = [Route(each.path, Endpoint(each, directory, request_log)) for each in operations]
    return Router(routes, redirect_slashes=False, default=_not_found)


def post_routing(
    operations: Sequence[Operation], directory: Directory, request_log: RequestLog
) -> Callable[[str], ASGIApp | None]:
    """Finds what answers a POST to a path, if it is one of ours. A fixed path takes one look-up."""
    posts = [each for each in operations if each.method == "POST"]
    fixed = {e.path: Endpoint(e, directory, request_log) for e in posts if "{" not in e.path}
    variable = routing([each for each in posts if each.path not in fixed], directory, request_log)
    patterns = [compile_path(each.path)[0] for each in posts if each.path not in fixed]

    def find(path: str) -> ASGIApp | None:
        return fixed.get(path) or (variable if any(p.match(path) for p in patterns) else None)

    return find


async def _not_found(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "http":
        message = "there is no such route; /openapi.json lists them, and /status is the status page"
        error = RequestError(message, status=404)
        await error_response(error)(scope, receive, send)
