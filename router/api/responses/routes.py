"""The route of OpenAI's Responses API."""

from protocol.errors import RequestError
from router.api.responses.body import ResponsesBody
from router.api.responses.reply import ResponsesFormat, rename_for_responses
from router.api.responses.truncation import generate_truncated
from router.generation.budget import Claim
from router.http.context import RequestContext
from router.http.endpoint import JSON_OR_EVENTS, Operation
from router.http.handlers import Handlers
from router.served_model import ServedModel


class ResponsesRoutes:
    def __init__(self, model: ServedModel, handlers: Handlers) -> None:
        self._model = model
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
        # Here, so that the reply echoes the values that were used.
        self._model.preprocessor.orders.defaults.fill_in(body)
        try:
            toolset = body.toolset()
            chat = body.as_chat(toolset)
            if body.truncation == "auto":
                generation = generate_truncated(self._model, chat, context.tenant, claim)
            else:
                generation = self._model.generate(chat, context.tenant, claim)
        except RequestError as error:
            rename_for_responses(error)
            raise
        return ResponsesFormat(generation, body, toolset)
