"""Turns a request's body into the work order that stands for it."""

import random

import msgspec

from protocol import worker_pb2 as pb
from protocol.errors import RequestError
from protocol.tokens import pack_tokens
from router.api.bodies import Body, ChatBody, CompletionBody, ResponseFormat
from router.refusals import too_long
from router.text.codec import Codec

# OpenAI's default on /v1/completions. A chat reply may fill the context.
_DEFAULT_COMPLETION_TOKENS = 16


class OrderBuilder:
    def __init__(self, codec: Codec, max_context_tokens: int, rng: random.Random) -> None:
        self._codec = codec
        self._max_context_tokens = max_context_tokens
        self._rng = rng

    async def for_chat(self, body: ChatBody) -> pb.WorkOrder:
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs: true", param="top_logprobs")
        max_tokens = body.max_completion_tokens or body.max_tokens or 0
        text = self._codec.chat_template.render([each.for_template() for each in body.messages])
        # The template has written whatever special tokens the model expects.
        tokens = await self._encode(text, max_tokens, add_special_tokens=False)
        top_logprobs = (body.top_logprobs or 0) if body.logprobs else None
        return self._order(body, tokens, max_tokens, top_logprobs)

    async def for_completion(self, body: CompletionBody) -> pb.WorkOrder:
        prompt = body.single_prompt()
        if isinstance(prompt, str):
            prompt = await self._encode(prompt, body.max_tokens or 0, add_special_tokens=True)
        room_tokens = max(0, self._max_context_tokens - len(prompt))
        default_tokens = min(max(_DEFAULT_COMPLETION_TOKENS, body.min_tokens or 0), room_tokens)
        return self._order(body, prompt, body.max_tokens or default_tokens, body.logprobs)

    async def _encode(self, text: str, max_tokens: int, *, add_special_tokens: bool) -> list[int]:
        if (least_tokens := self._codec.least_tokens(text)) > self._max_context_tokens:
            raise too_long(f"at least {least_tokens}", max_tokens, self._max_context_tokens)
        return await self._codec.encode(text, add_special_tokens=add_special_tokens)

    def _order(
        self, body: Body, tokens: list[int], max_tokens: int, top_logprobs: int | None
    ) -> pb.WorkOrder:
        if not tokens:
            raise RequestError("the prompt is empty", param="prompt")
        room_tokens = self._max_context_tokens - len(tokens)
        if max(1, max_tokens) > room_tokens:
            raise too_long(len(tokens), max_tokens, self._max_context_tokens)
        if (body.min_tokens or 0) > (max_tokens or room_tokens):
            raise RequestError("min_tokens is above max_tokens", param="min_tokens")
        self._check_vocabulary(tokens, "prompt")
        self._check_vocabulary(body.stop_token_ids or [], "stop_token_ids")
        self._check_vocabulary(list(body.logit_bias or {}), "logit_bias")
        eos_token_ids = () if body.ignore_eos else self._codec.eos_token_ids
        sampling = pb.Sampling(
            temperature=1 if body.temperature is None else body.temperature,
            top_p=body.top_p,
            # No probability mass still leaves the likeliest token.
            top_k=1 if body.top_p == 0 else min(max(0, body.top_k or 0), self._codec.vocab_size),
            # Chosen here, so that every worker that serves the request draws the same tokens.
            seed=self._rng.getrandbits(64) if body.seed is None else body.seed % (1 << 64),
            seeded=body.seed is not None,
            max_tokens=max_tokens,
            min_tokens=body.min_tokens,
            stop_token_ids=[*eos_token_ids, *(body.stop_token_ids or [])],
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            repetition_penalty=None if body.repetition_penalty == 1 else body.repetition_penalty,
            logit_bias=body.logit_bias,
            top_logprobs=top_logprobs,
        )
        return pb.WorkOrder(
            packed_tokens=pack_tokens(tokens),
            prompt_tokens=len(tokens),
            sampling=sampling,
            grammar=_grammar(body.response_format),
        )

    def _check_vocabulary(self, tokens: list[int], param: str) -> None:
        if (highest := max(tokens, default=0)) >= self._codec.vocab_size:
            message = f"token {highest} is outside the vocabulary of {self._codec.vocab_size}"
            raise RequestError(message, param=param)


def _grammar(response_format: ResponseFormat | None) -> pb.Grammar | None:
    if response_format is None or response_format.type == "text":
        return None
    if response_format.type == "json_object":
        return pb.Grammar(json_object=True)
    if response_format.json_schema is None:
        raise RequestError("response_format lacks its json_schema", param="response_format")
    return pb.Grammar(json_schema=msgspec.json.encode(response_format.json_schema.schema).decode())
