"""Splits one name between models by share, keeping each conversation on one side.

The choice is a pure function of the conversation and the shares, so all routers agree without
sharing any state.
"""

import math
from collections.abc import Mapping

import msgspec
from xxhash import xxh3_64_intdigest

from router.generation.messages import text_of
from router.generation.request import ChatRequest, CompletionRequest

# A raw prompt has no turns, so its beginning stands for its conversation. A shorter prompt may
# change sides as it grows, but it has only a block or two of cache to lose.
_OPENING_TOKENS = 64
_OPENING_CHARS = 256


def conversation_key(
    request: ChatRequest | CompletionRequest, tenant_name: str, session_id: str | None
) -> int:
    """A hash of what stays the same from one turn of a conversation to the next."""
    return xxh3_64_intdigest(msgspec.msgpack.encode([tenant_name, session_id or _opening(request)]))


def rank_sides(shares: Mapping[str, float], key: int) -> list[str]:
    """The models that have a share, with the conversation's own side first.

    This is weighted rendezvous hashing. When one share grows at the expense of the others,
    conversations move only to that side, and only as many as the new share needs.
    """

    def score(side: str) -> float:
        uniform = ((xxh3_64_intdigest(side.encode(), seed=key) >> 12) + 0.5) / (1 << 52)
        return math.log(uniform) / shares[side]

    return sorted((side for side, share in shares.items() if share), key=score, reverse=True)


def _opening(request: ChatRequest | CompletionRequest) -> object:
    if isinstance(request, CompletionRequest):
        prompt = request.prompts()[0]
        return prompt[: _OPENING_CHARS if isinstance(prompt, str) else _OPENING_TOKENS]
    texts = []
    for message in request.messages:
        texts.append(text_of(message.content))
        if message.role == "user":
            break
    return texts
