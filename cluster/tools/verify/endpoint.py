"""A model behind OpenAI's API, and what it turns out to be able to do."""

import secrets
from collections.abc import Awaitable
from typing import Annotated, Self

from msgspec import Meta, Struct

from cluster.tools.verify.connection import Connection, Refused
from cluster.tools.verify.prompt import Prompt
from cluster.tools.verify.scores import LEAST_LOGPROB, TOP_TOKENS, Context, Reply, Score, Trace
from protocol.errors import SetupError
from router.generation.options import Json

_PROBE = "a good day"
_NAMES_SHOWN = 8


class _Model(Struct):
    id: str
    max_model_len: int | None = None


class _Models(Struct):
    data: list[_Model]


class _Tokens(Struct):
    tokens: Annotated[list[int], Meta(min_length=1)]


class _Text(Struct):
    prompt: str


class _Logprobs(Struct):
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None


class _Choice(Struct):
    text: str
    logprobs: _Logprobs | None = None


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int


class _Completion(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1)]
    usage: _Usage
    model: str | None = None
    baton: Trace | None = None


class Endpoint:
    def __init__(self, connection: Connection, model: str, context_tokens: int | None) -> None:
        self.url = connection.url
        self.model = model
        self.context_tokens = context_tokens
        self.can_tokenize = self.has_logprobs = self.can_score_prompts = False
        self._connection = connection
        self._answering_models: set[str] = set()
        # vLLM's additions. With a new salt, no block comes from the cache of an earlier run.
        self._additions: Json = {
            "ignore_eos": True,
            "skip_special_tokens": False,
            # A server may otherwise take these from the model's generation_config.json.
            "repetition_penalty": 1,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "cache_salt": secrets.token_hex(16),
        }

    @classmethod
    async def find(
        cls, connection: Connection, model: str | None, flag: str, preferred: str | None = None
    ) -> Self:
        """`model` must be there. Without one: `preferred` if it is listed, or else the first."""
        try:
            listed = (await connection.ask("/v1/models", None, _Models)).data
        except Refused as refusal:
            if not model:
                raise SetupError(f"{refusal}; check the URL, or give {flag}") from None
            listed = []
        limits = {each.id: each.max_model_len for each in listed}
        if model and limits and model not in limits:
            names = ", ".join(list(limits)[:_NAMES_SHOWN])
            raise SetupError(f"{connection.url} does not serve {model!r}; it has {names}")
        model = model or (preferred if preferred in limits else next(iter(limits), None))
        if not model:
            raise SetupError(f"{connection.url} lists no model; give {flag}")
        endpoint = cls(connection, model, limits.get(model))
        await endpoint._probe()
        return endpoint

    async def tokenize(self, prompt: Prompt) -> list[int]:
        if not prompt.messages:
            return await self._tokenize({"prompt": prompt.text})
        tools = {"tools": prompt.tools} if prompt.tools else {}
        return await self._tokenize({"messages": prompt.messages} | tools)

    async def encode(self, text: str) -> list[int]:
        """With no special token added."""
        return await self._tokenize({"prompt": text, "add_special_tokens": False})

    async def decode(self, ids: list[int]) -> str:
        body = {"model": self.model, "tokens": ids}
        return (await self._connection.ask("/detokenize", body, _Text)).prompt

    async def generate(
        self, context: Context, max_tokens: int, *, scored: bool, may_end: bool = False
    ) -> Reply:
        """The greedy reply. Unless `may_end`, it runs past its end where the server allows that."""
        options: Json = {"logprobs": TOP_TOKENS} if scored else {}
        if may_end and self._additions:
            options["ignore_eos"] = False
        answer = await self._complete(context, max_tokens, options)
        tokens = answer.usage.completion_tokens
        scores = self._scores(answer, slice(None), drawn=True) if scored else []
        # The token that ends a reply may be counted and not scored.
        if scored and len(scores) not in (tokens, tokens - 1):
            raise Refused(f"{self.url} scored {len(scores)} of its {tokens} tokens")
        return Reply(answer.choices[0].text, tokens, scores, answer.baton)

    async def score_prompt(self, context: Context) -> list[Score]:
        """Of each token but the first, which nothing predicts."""
        answer = await self._complete(context, 1, {"logprobs": TOP_TOKENS, "echo": True})
        scores = self._scores(answer, slice(1, answer.usage.prompt_tokens), drawn=False)
        if len(scores) != answer.usage.prompt_tokens - 1:
            raise Refused(f"{self.url} did not score the whole prompt")
        return scores

    async def _probe(self) -> None:
        try:
            await self.generate(_PROBE, 1, scored=False)
        except Refused:
            self._additions = {}
            await self.generate(_PROBE, 1, scored=False)
        self.can_tokenize = await _works(self.encode(_PROBE))
        self.has_logprobs = await _works(self.generate(_PROBE, 2, scored=True))
        self.can_score_prompts = self.has_logprobs and await _works(self.score_prompt(_PROBE))

    async def _tokenize(self, body: Json) -> list[int]:
        body = {"model": self.model} | body
        return (await self._connection.ask("/tokenize", body, _Tokens)).tokens

    async def _complete(self, context: Context, max_tokens: int, options: Json) -> _Completion:
        body = {"model": self.model, "prompt": context, "max_tokens": max_tokens, "temperature": 0}
        answer = await self._connection.ask(
            "/v1/completions", body | self._additions | options, _Completion
        )
        if answer.baton and answer.model:
            self._answering_models.add(answer.model)
        if len(self._answering_models) > 1:
            sides = " and ".join(sorted(self._answering_models))
            raise SetupError(f"{self.model} is split between {sides}; name just one of them")
        if isinstance(context, list) and answer.usage.prompt_tokens != len(context):
            read_tokens = answer.usage.prompt_tokens
            raise SetupError(f"{self.url} read {read_tokens} tokens of a prompt of {len(context)}")
        return answer

    def _scores(self, answer: _Completion, part: slice, *, drawn: bool) -> list[Score]:
        given = answer.choices[0].logprobs
        if given is None:
            raise Refused(f"{self.url} gave no log probabilities")
        columns = given.tokens or [], given.token_logprobs or [], given.top_logprobs or []
        scores = []
        for token, logprob, listed in list(zip(*columns, strict=False))[part]:
            if logprob is None or not listed:
                raise Refused(f"{self.url} gave no log probability for the token {token!r}")
            top = {name: _bounded(value) for name, value in listed.items()}
            choice = token if drawn else max(top, key=top.__getitem__)
            scores.append(Score(token, _bounded(logprob), choice, top))
        return scores


def _bounded(logprob: float) -> float:
    return min(max(LEAST_LOGPROB, logprob), -LEAST_LOGPROB)


async def _works(attempt: Awaitable[object]) -> bool:
    try:
        await attempt
    except Refused:
        return False
    return True
