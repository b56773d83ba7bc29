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
from router.model_directory import ModelDirectory


class OpenAiRoutes:
    def __init__(self, models: ModelDirectory, handlers: Handlers) -> None:
        self._models = models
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
        model = self._models.route(body, context)
        return ChatFormat(model.generate(body, context.tenant, claim), body)

    def _complete(
        self, body: CompletionBody, context: RequestContext, claim: Claim
    ) -> CompletionFormat:
        model = self._models.route(body, context)
        return CompletionFormat(model.generate(body, context.tenant, claim), body)

    async def _list_models(self, context: RequestContext) -> Response:
        models, tenant = self._models, context.tenant
        described = [models.describe(name, tenant) for name in models.names(tenant)]
        return json_response({"object": "list", "data": described})

    async def _describe_model(self, context: RequestContext) -> Response:
        return json_response(self._models.describe(context.path_params["id"], context.tenant))
