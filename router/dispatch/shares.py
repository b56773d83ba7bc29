"""How much of the cluster each tenant, and each priority, has in use through this router."""

from collections import Counter
from typing import Any

from router.dispatch.request_state import RequestState

# A light tenant has less than 1/_LIGHT_USE of the tokens in flight that a typical tenant has.
_LIGHT_USE = 2
# A heavy tenant has more than 1/_HEAVY_USE of all tokens in flight.
_HEAVY_USE = 4


class Shares:
    def __init__(self) -> None:
        self._requests: set[RequestState] = set()
        self._tokens: Counter[str] = Counter()
        self._priorities: Counter[int] = Counter()

    def add(self, request: RequestState) -> None:
        if request not in self._requests:
            self._requests.add(request)
            self._tokens[request.template.tenant] += _size_tokens(request)
            self._priorities[request.template.priority] += 1

    def discard(self, request: RequestState) -> None:
        if request in self._requests:
            self._requests.remove(request)
            _subtract(self._tokens, request.template.tenant, _size_tokens(request))
            _subtract(self._priorities, request.template.priority, 1)

    def tokens(self, tenant: str) -> int:
        return self._tokens[tenant]

    def is_heavy(self, tenant: str) -> bool:
        return _HEAVY_USE * self._tokens[tenant] > self._tokens.total()

    def goes_first(self, request: RequestState) -> bool:
        """Whether this request will be scheduled ahead of most of those in flight."""
        order = request.template
        if not self._requests:
            return False
        if self._tokens.keys() == {order.tenant} and self._priorities.keys() == {order.priority}:
            return False
        behind = sum(n for priority, n in self._priorities.items() if priority < order.priority)
        if behind or order.priority < min(self._priorities):
            return 2 * behind > len(self._requests)
        # The token-weighted mean of the tenants' usage, so that among equals none goes first.
        typical_tokens = sum(each * each for each in self._tokens.values()) / self._tokens.total()
        return _LIGHT_USE * (self._tokens[order.tenant] + _size_tokens(request)) < typical_tokens


def _subtract(counts: Counter[Any], key: object, amount: int) -> None:
    if left := counts.pop(key) - amount:
        counts[key] = left


def _size_tokens(request: RequestState) -> int:
    # A stream takes a slot and a share of each step, however short its prompt.
    return request.template.prompt_tokens + 256
