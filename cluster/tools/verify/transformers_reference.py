"""transformers' own forward pass as the reference."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import Cache

from cluster.tools.verify.prompt import Prompt
from cluster.tools.verify.scores import LEAST_LOGPROB, TOP_TOKENS, Context, Reply, Score, bytes_of
from cluster.tools.verify.transformers_loading import Checkpoint, failures_as
from protocol.errors import SetupError
from protocol.model import ModelLimits, load_tokenizer
from router.text.vocabulary import Vocabulary

Result = TypeVar("Result")

# Logits for this many tokens of a large vocabulary take about 150 MB.
_CHUNK_TOKENS = 256


class TransformersReference:
    can_tokenize = has_logprobs = can_score_prompts = True

    def __init__(self, name: str, checkpoint: Checkpoint) -> None:
        limits = ModelLimits.read(checkpoint.folder)
        self.name = name
        self.context_tokens = limits.max_context_tokens
        self._model = checkpoint.model
        self._checkpoint = checkpoint
        self._end_ids = {*limits.eos_token_ids, checkpoint.tokenizer.eos_token_id}
        vocabulary = Vocabulary(load_tokenizer(checkpoint.folder), limits.vocab_size)
        self._spellings = [vocabulary.spelling(each)[0] for each in range(limits.vocab_size)]
        self._ids: dict[str, list[int]] = defaultdict(list)
        for token_id, token in enumerate(self._spellings):
            for spelling in {token, bytes_of(token).decode(errors="replace")}:
                self._ids[spelling].append(token_id)
        # One pass uses every core.
        self._turn = asyncio.Lock()

    async def tokenize(self, prompt: Prompt) -> list[int]:
        return self._checkpoint.tokenize(prompt)

    async def generate(self, context: Context, max_tokens: int, *, may_end: bool) -> Reply:
        assert isinstance(context, list)
        return await self._compute(lambda: self._generate(context, max_tokens, may_end))

    async def score(
        self, context: Context, reply: list[str], *, with_prompt: bool
    ) -> tuple[list[Score], list[Score]]:
        assert isinstance(context, list)
        if unknown := [token for token in reply if token not in self._ids]:
            raise SetupError(f"the reference's vocabulary lacks the token {unknown[0]!r}")
        text = [[each] for each in context] + [self._ids[token] for token in reply]
        scores = await self._compute(lambda: self._score(text))
        return scores[: len(context) - 1] if with_prompt else [], scores[len(context) - 1 :]

    async def _compute(self, work: Callable[[], Result]) -> Result:
        async with self._turn:
            with failures_as("transformers failed"):
                return await asyncio.to_thread(work)

    def _score(self, text: list[list[int]]) -> list[Score]:
        """`text` has, for each position, the ids that are spelled alike. The likeliest is taken."""
        reader = _Reader(self._model)
        scores: list[Score] = []
        chunk = list(text[0])
        for at, ids in enumerate(text[1:], 1):
            if len(ids) == 1 and len(chunk) < _CHUNK_TOKENS and at < len(text) - 1:
                chunk += ids
                continue
            logprobs = reader.read(chunk)
            last = ids[int(logprobs[-1, ids].argmax())]
            scores += map(self._score_of, logprobs, [*chunk[1:], last])
            chunk = [last]
        return scores

    def _generate(self, prompt: list[int], max_tokens: int, may_end: bool) -> Reply:
        # Not `generate`, which would apply the penalties in the checkpoint's own settings.
        reader = _Reader(self._model)
        for start in range(0, len(prompt), _CHUNK_TOKENS):
            logprobs = reader.read(prompt[start : start + _CHUNK_TOKENS])[-1]
        scores: list[Score] = []
        while len(scores) < max_tokens:
            token_id = int(logprobs.argmax())
            if may_end and token_id in self._end_ids:
                break
            scores.append(self._score_of(logprobs, token_id))
            logprobs = reader.read([token_id])[-1]
        text = b"".join(bytes_of(each.token) for each in scores).decode(errors="replace")
        return Reply(text, len(scores), scores)

    def _score_of(self, logprobs: Tensor, token_id: int) -> Score:
        ids = [*logprobs.topk(TOP_TOKENS).indices.tolist(), token_id]
        tokens, values = [self._spellings[each] for each in ids], logprobs[ids].tolist()
        # Of two tokens that read alike the likelier stays, as in the API.
        top = dict(reversed(list(zip(tokens, values, strict=True))))
        return Score(tokens[-1], values[-1], tokens[0], top)


class _Reader:
    """Feeds one text to the model, a piece at a time."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache: dict[str, Cache] = {}

    @torch.inference_mode()
    def read(self, ids: list[int]) -> Tensor:
        """[tokens, vocabulary]: each row has the log probabilities of the token after its own."""
        inputs = torch.tensor([ids], device=self._model.device)
        output = self._model(input_ids=inputs, use_cache=True, **self._cache)
        # Its name differs between releases, but is the same going in as coming out.
        self._cache = {name: each for name, each in output.items() if isinstance(each, Cache)}
        if not self._cache:
            raise SetupError(
                "this model keeps no KV cache in transformers; serve it, and give a URL"
            )
        logprobs: Tensor = output.logits[0].log_softmax(-1, dtype=torch.float32).cpu()
        if logprobs.isnan().any():
            raise SetupError("the reference computes NaN; check its weights and --reference-dtype")
        return logprobs.clamp(min=LEAST_LOGPROB)
