"""Anthropic's `cache_control` marks, as the prefixes that they ask to keep."""

from collections.abc import Iterable, Iterator

from router.api.anthropic.conversation import Block, CacheControl, Turn
from router.generation.retention import Breakpoint, CacheWish

_DURATIONS_S = {None: 300, "5m": 300, "1h": 3600}


def cache_wish(
    leading: Iterable[CacheControl | None], turns: list[Turn], last: CacheControl | None
) -> CacheWish | None:
    """`leading` are the marks on the tools and the system prompt, and `last` is the request's own.

    Templates differ in where they put the tools, so a mark on either covers both.
    """
    # A later mark covers the earlier ones of its duration.
    next_texts: dict[int, str] = {}
    for item in (*leading, *(each for turn in turns for each in _in_order(turn.content)), last):
        if isinstance(item, CacheControl):
            next_texts[_DURATIONS_S[item.ttl]] = ""
        elif item and not item.isspace():
            next_texts = {duration_s: text or item for duration_s, text in next_texts.items()}
    breakpoints = [Breakpoint(*each) for each in next_texts.items()]
    return CacheWish("cache_control", breakpoints) if breakpoints else None


def _in_order(content: str | list[Block]) -> Iterator[str | CacheControl | None]:
    """The texts and the marks."""
    if isinstance(content, str):
        yield content
        return
    for block in content:
        yield block.text
        if isinstance(block.content, str | list):
            yield from _in_order(block.content)
        yield block.cache_control
