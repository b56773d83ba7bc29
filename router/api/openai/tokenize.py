"""/tokenize and /detokenize, as vLLM has them."""

from typing import Annotated

from msgspec import Meta, Struct

from protocol.errors import RequestError
from router.generation.messages import Message
from router.generation.options import Json, TokenCount
from router.generation.request import ChatRequest, ToolList
from router.http.context import RequestContext
from router.http.endpoint import Operation
from router.http.handlers import Handlers
from router.model_directory import ModelDirectory
from router.served_model import ServedModel
from router.text.codec import TooManyTokens, TooMuchText


class TokenizeBody(Struct):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: Annotated[list[Message], Meta(min_length=1)] | None = None
    tools: ToolList | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Json | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(Struct):
    tokens: list[TokenCount]
    model: str | None = None


class TokenizeRoutes:
    def __init__(self, models: ModelDirectory, handlers: Handlers) -> None:
        self._handlers = handlers
        self._models = models

    def operations(self) -> list[Operation]:
        tokenize = self._handlers.answering(TokenizeBody, self._tokenize)
        detokenize = self._handlers.answering(DetokenizeBody, self._detokenize)
        return [
            Operation("POST", "/tokenize", "Text or messages to tokens", tokenize, TokenizeBody),
            Operation("POST", "/detokenize", "Tokens to text", detokenize, DetokenizeBody),
        ]

    def _tokenize(self, body: TokenizeBody, context: RequestContext) -> Json:
        model = self._models.for_token_ids(body.model, context)
        param = "prompt" if body.messages is None else "messages"
        try:
            tokens = _tokens(model, body)
        except TooManyTokens:
            raise _too_many(model, param) from None
        except TooMuchText as error:
            raise RequestError(str(error), param=param) from None
        names = map(model.codec.tokenizer.id_to_token, tokens)
        return {
            "count": len(tokens),
            "max_model_len": model.spec.max_context_tokens,
            "tokens": tokens,
            "token_strs": list(names) if body.return_token_strs else None,
        }

    def _detokenize(self, body: DetokenizeBody, context: RequestContext) -> Json:
        model = self._models.for_token_ids(body.model, context)
        if len(body.tokens) > model.preprocessor.max_tokenized_tokens:
            raise _too_many(model, "tokens")
        model.preprocessor.orders.check_vocabulary(body.tokens, "tokens")
        return {"prompt": model.codec.vocabulary.decode(body.tokens)}


def _tokens(model: ServedModel, body: TokenizeBody) -> list[int]:
    limit_tokens = model.preprocessor.max_tokenized_tokens
    if body.prompt is not None and body.messages is None:
        special = body.add_special_tokens is not False
        prompt = model.codec.encode(body.prompt, limit_tokens, add_special_tokens=special)
        return prompt.tokens.tolist()
    if body.prompt is not None or body.messages is None:
        raise RequestError("send either prompt or messages", param="prompt")
    chat = ChatRequest(
        messages=body.messages,
        tools=body.tools,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        chat_template_kwargs=body.chat_template_kwargs,
    )
    return model.preprocessor.chat_prompts.tokens(chat, limit_tokens)


def _too_many(model: ServedModel, param: str) -> RequestError:
    limit_tokens = model.preprocessor.max_tokenized_tokens
    return RequestError(f"this route takes up to {limit_tokens} tokens", param=param)
