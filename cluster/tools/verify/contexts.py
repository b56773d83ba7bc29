"""Turns a prompt into the tokens that both sides are given."""

from dataclasses import dataclass, replace
from itertools import zip_longest

from cluster.tools.verify.connection import Refused
from cluster.tools.verify.endpoint import Endpoint
from cluster.tools.verify.prompt import Prompt
from cluster.tools.verify.reference import Reference
from cluster.tools.verify.scores import Context
from protocol.errors import SetupError


@dataclass(frozen=True)
class Mistokenized:
    """A prompt that the two sides turn into different tokens. None is a prompt's end."""

    prompt: str
    position: int
    token_id: int | None
    reference_token_id: int | None


class Contexts:
    def __init__(self, endpoint: Endpoint, reference: Reference, max_tokens: int) -> None:
        sides: list[Endpoint | Reference] = [endpoint, reference]
        self._tokenizers = [side for side in sides if side.can_tokenize]
        self._context_tokens = min(filter(None, (s.context_tokens for s in sides)), default=None)
        self._max_tokens = max_tokens
        # Whether a chat had to be sent as plain text.
        self.has_flattened = False

    async def of(self, prompt: Prompt) -> Context | Mistokenized:
        try:
            return await self._tokenize(prompt)
        except Refused:
            if not (prompt.messages and prompt.text):
                raise
        self.has_flattened = True
        return await self._tokenize(replace(prompt, messages=[]))

    async def _tokenize(self, prompt: Prompt) -> Context | Mistokenized:
        if not self._tokenizers:
            if prompt.messages:
                raise Refused("neither side has /tokenize, so chat messages cannot be compared")
            return prompt.text
        by_side = [await side.tokenize(prompt) for side in self._tokenizers]
        for position, (ours, theirs) in enumerate(zip_longest(by_side[0], by_side[-1])):
            if ours != theirs:
                return Mistokenized(prompt.name, position, ours, theirs)
        if not by_side[0]:
            raise SetupError("the prompt has no tokens")
        return self._fit(by_side[0], prompt.may_be_cut)

    def _fit(self, ids: list[int], may_be_cut: bool) -> list[int]:
        if self._context_tokens is None:
            return ids
        # A server draws one token even when it only scores a text.
        room_tokens = self._context_tokens - self._max_tokens - 1
        if room_tokens < (1 if may_be_cut else len(ids)):
            raise SetupError(
                f"its {len(ids):,} tokens and --max-tokens {self._max_tokens:,} "
                f"leave no room in a context of {self._context_tokens:,}"
            )
        return ids[-room_tokens:]
