"""Turns a request's wish to keep its prompt cached into the `retentions` of its orders."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from protocol.worker_pb2 import Retention

DAY_S = 24 * 3600
# OpenAI's names for caching as usual, which asks for nothing.
_USUAL_CACHING = (None, "in_memory", "in-memory")
# Enough to find a text in the prompt. Searching backwards takes time in proportion to it.
_SOUGHT_CHARS = 64


class Breakpoint(NamedTuple):
    """The end of a prefix that is to stay cached."""

    duration_s: int
    # The first text of the request that is not in the prefix. Empty if there is none.
    next_text: str = ""


class CacheWish(NamedTuple):
    # The parameter that made it.
    param: str
    # Empty if the parameter has a value that Baton does not know.
    breakpoints: Sequence[Breakpoint]


def openai_wish(prompt_cache_retention: object) -> CacheWish | None:
    """No value is refused, because the first release accepted any."""
    if prompt_cache_retention in _USUAL_CACHING:
        return None
    breakpoints = [Breakpoint(DAY_S)] if prompt_cache_retention == "24h" else []
    return CacheWish("prompt_cache_retention", breakpoints)


def retentions(
    wish: CacheWish, share: float, prompt_text: str, count_tokens: Callable[[str], int]
) -> list[Retention]:
    """A template may change or repeat a text. The prefix is then longer than asked, not shorter."""
    found = []
    for duration_s, next_text in wish.breakpoints if share else ():
        sought = next_text.lstrip()[:_SOUGHT_CHARS].rstrip()
        end = prompt_text.rfind(sought) if sought else -1
        tokens = count_tokens(prompt_text[:end]) if end > 0 else 0
        found.append(Retention(tokens=tokens, duration_s=duration_s, share=share))
    return found
