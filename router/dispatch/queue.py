"""Requests that no worker has room for. They wait here, where they pin no KV."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from router.dispatch.request_state import RequestState
from router.dispatch.shares import Shares


class _Line(NamedTuple):
    """Requests that are let in first come, first served."""

    # Requests of one kind can use the same workers, so none of them passes another that is stuck.
    kind: Hashable
    is_new: bool
    priority: int
    tenant: str


@dataclass(frozen=True, slots=True)
class _Place:
    line: _Line
    tokens: int
    since_s: float
    deadline_s: float


class RequestQueue:
    def __init__(self, shares: Shares) -> None:
        self.tokens = 0
        self._shares = shares
        self._places: dict[RequestState, _Place] = {}
        self._lines: dict[_Line, dict[RequestState, None]] = {}
        self._totals: dict[Hashable, tuple[int, int]] = {}

    def __len__(self) -> int:
        return len(self._places)

    def waiting_for(self, kind: Hashable) -> tuple[int, int]:
        """How many requests, and their tokens."""
        return self._totals.get(kind, (0, 0))

    def add(self, request: RequestState, kind: Hashable, now_s: float, wait_s: float) -> None:
        order = request.template
        line = _Line(kind, not request.generated, order.priority, order.tenant)
        place = self._places[request] = _Place(line, order.prompt_tokens, now_s, now_s + wait_s)
        self._lines.setdefault(line, {})[request] = None
        self._count(kind, 1, place.tokens)

    def discard(self, request: RequestState) -> None:
        if (place := self._places.pop(request, None)) is not None:
            del self._lines[place.line][request]
            if not self._lines[place.line]:
                del self._lines[place.line]
            self._count(place.line.kind, -1, -place.tokens)

    def overdue(self, now_s: float) -> list[RequestState]:
        return [request for request, place in self._places.items() if place.deadline_s <= now_s]

    def next_up(self) -> tuple[RequestState, float]:
        """The request that `let_in` would try first, and since when it has waited."""
        request = next(iter(self._lines[min(self._lines, key=self._rank)]))
        return request, self._places[request].since_s

    def let_in(self, try_start: Callable[[RequestState], bool]) -> None:
        """Start interrupted streams first, then by priority, then the least busy tenant's."""
        stuck: set[Hashable] = set()
        while lines := [line for line in self._lines if line.kind not in stuck]:
            line = min(lines, key=self._rank)
            request = next(iter(self._lines[line]))
            if try_start(request):
                self.discard(request)
            else:
                stuck.add(line.kind)

    def _rank(self, line: _Line) -> tuple[bool, int, int]:
        return line.is_new, -line.priority, self._shares.tokens(line.tenant)

    def _count(self, kind: Hashable, requests: int, tokens: int) -> None:
        self.tokens += tokens
        had_requests, had_tokens = self._totals.pop(kind, (0, 0))
        if had_requests + requests:
            self._totals[kind] = had_requests + requests, had_tokens + tokens
