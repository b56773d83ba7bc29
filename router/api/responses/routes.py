"""The route of OpenAI's Responses API."""

from protocol.errors import RequestError
from router.api.responses.body import ResponsesBody
from router.api.responses.reply import ResponsesFormat, rename_for_responses
from router.api.responses.truncation import generate_truncated
from router.generation.budget import Claim
from router.http.context import RequestContext
from router.http.endpoint import JSON_OR_EVENTS, Operation
from router.http.handlers import Handlers
from router.model_directory import ModelDirectory


class ResponsesRoutes:
    def __init__(self, models: ModelDirectory, handlers: Handlers) -> None:
        self._models = models
        self._handlers = handlers

    def operations(self) -> list[Operation]:
        respond = self._handlers.generating(ResponsesBody, self._respond)
        summary = "Answer, as the Responses API does"
        return [
            Operation(
                "POST", "/v1/responses", summary, respond, ResponsesBody, media_types=JSON_OR_EVENTS
            )
        ]

    def _respond(
        self, body: ResponsesBody, context: RequestContext, claim: Claim
    ) -> ResponsesFormat:
        try:
            toolset = body.toolset()
            chat = body.as_chat(toolset)
            model = self._models.route(chat, context)
            # The reply echoes the values that were used.
            model.preprocessor.orders.defaults.fill_in(body)
            if body.truncation == "auto":
                generation = generate_truncated(model, chat, context.tenant, claim)
            else:
                generation = model.generate(chat, context.tenant, claim)
        except RequestError as error:
            rename_for_responses(error)
            raise
        return ResponsesFormat(generation, body, toolset)
