"""OpenAI's chat, completion and model routes."""

from functools import partial

from starlette.responses import Response

from router.api.openai.bodies import ChatBody, CompletionBody
from router.api.openai.formats import ChatFormat, CompletionFormat
from router.generation.budget import Claim
from router.http.context import RequestContext
from router.http.endpoint import JSON_OR_EVENTS, Operation
from router.http.handlers import Handlers
from router.http.responses import json_response
from router.served_model import ServedModel


class OpenAiRoutes:
    def __init__(self, model: ServedModel, handlers: Handlers) -> None:
        self._model = model
        self._handlers = handlers

    def operations(self) -> list[Operation]:
        post = partial(Operation, "POST", media_types=JSON_OR_EVENTS)
        chat = self._handlers.generating(ChatBody, self._chat)
        complete = self._handlers.generating(CompletionBody, self._complete)
        return [
            post("/v1/chat/completions", "Answer a conversation", chat, ChatBody),
            post("/v1/completions", "Complete a text", complete, CompletionBody),
            Operation("GET", "/v1/models", "List the models", self._list_models),
            Operation("GET", "/v1/models/{id:path}", "Describe a model", self._describe_model),
        ]

    def _chat(self, body: ChatBody, context: RequestContext, claim: Claim) -> ChatFormat:
        return ChatFormat(self._model.generate(body, context.tenant, claim), body)

    def _complete(
        self, body: CompletionBody, context: RequestContext, claim: Claim
    ) -> CompletionFormat:
        return CompletionFormat(self._model.generate(body, context.tenant, claim), body)

    async def _list_models(self, _context: RequestContext) -> Response:
        catalog = self._model.catalog
        models = list(map(catalog.describe, catalog.names()))
        return json_response({"object": "list", "data": models})

    async def _describe_model(self, context: RequestContext) -> Response:
        return json_response(self._model.catalog.describe(context.path_params["id"]))
