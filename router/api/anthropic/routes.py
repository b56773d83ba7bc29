"""The routes of Anthropic's Messages API."""

from functools import partial

from protocol.errors import RequestError
from router.api.anthropic.body import CountTokensBody, MessagesBody
from router.api.anthropic.errors import anthropic_error
from router.api.anthropic.reply import MessagesFormat
from router.generation.budget import Claim
from router.generation.options import Json
from router.http.context import RequestContext
from router.http.endpoint import JSON_OR_EVENTS, Operation
from router.http.handlers import Handlers
from router.model_directory import ModelDirectory
from router.text.codec import TooManyTokens, TooMuchText


class AnthropicRoutes:
    def __init__(self, models: ModelDirectory, handlers: Handlers) -> None:
        self._models = models
        self._handlers = handlers

    def operations(self) -> list[Operation]:
        post = partial(Operation, "POST", error_format=anthropic_error)
        answer = self._handlers.generating(MessagesBody, self._answer)
        count = self._handlers.answering(CountTokensBody, self._count_tokens)
        summary = "Answer, as Anthropic's Messages API does"
        return [
            post("/v1/messages", summary, answer, MessagesBody, media_types=JSON_OR_EVENTS),
            post("/v1/messages/count_tokens", "Count a prompt's tokens", count, CountTokensBody),
        ]

    def _answer(self, body: MessagesBody, context: RequestContext, claim: Claim) -> MessagesFormat:
        # A worker computes a prompt only on its way to a token.
        chat = body.as_chat(max(1, body.max_tokens))
        model = self._models.route(chat, context)
        return MessagesFormat(model.generate(chat, context.tenant, claim), body)

    def _count_tokens(self, body: CountTokensBody, context: RequestContext) -> Json:
        chat = body.as_chat()
        preprocessor = self._models.route(chat, context).preprocessor
        limit_tokens = preprocessor.max_tokenized_tokens
        try:
            tokens = preprocessor.chat_prompts.tokens(chat, limit_tokens)
        except (TooManyTokens, TooMuchText):
            message = f"prompt is too long to count; this route takes up to {limit_tokens} tokens"
            raise RequestError(message, param="messages") from None
        return {"input_tokens": len(tokens)}
