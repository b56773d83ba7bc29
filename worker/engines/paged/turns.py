"""Whose prompt is computed next."""

from collections.abc import Iterable

from worker.engines.paged.sequence import TokenSequence

# How far a tenant that was quiet may run ahead of a busy one: a few ordinary prompts.
_HEAD_START_TOKENS = 16_384


class Turns:
    """Orders prompts: interrupted streams first, then by priority, then round-robin between
    tenants, then by earliest deadline.

    A router gives a short prompt a near deadline, so it passes a long one. The long one's deadline
    comes nearer all the same, and so none starves.
    """

    def __init__(self) -> None:
        self._served_tokens: dict[str, int] = {}

    def in_order(self, sequences: Iterable[TokenSequence]) -> list[TokenSequence]:
        served = self._served_tokens
        return sorted(
            sequences,
            key=lambda each: (
                not each.is_streaming,
                -each.priority,
                served.get(each.tenant, -_HEAD_START_TOKENS),
                each.due_s,
            ),
        )

    def charge(self, tenant: str, tokens: int) -> None:
        served = self._served_tokens
        served[tenant] = served.get(tenant, -_HEAD_START_TOKENS) + tokens
        # Counts are kept relative to the one in turn, so that idleness earns the head start alone.
        if (excess := served[tenant] - tokens) > 0:
            self._served_tokens = {
                name: count - excess
                for name, count in served.items()
                if count - excess > -_HEAD_START_TOKENS
            }
