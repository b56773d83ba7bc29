"""Jobs that no worker has room for. They wait here, where they pin no KV."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from router.dispatch.request_state import Job
from router.dispatch.shares import Shares


class _Line(NamedTuple):
    """Jobs that are let in first come, first served."""

    # Jobs of one kind can use the same workers, so none of them passes another that is stuck.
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


class WaitingRoom:
    def __init__(self, shares: Shares) -> None:
        self.tokens = 0
        self._shares = shares
        self._places: dict[Job, _Place] = {}
        self._lines: dict[_Line, dict[Job, None]] = {}
        self._totals: dict[Hashable, tuple[int, int]] = {}

    def __len__(self) -> int:
        return len(self._places)

    def waiting_for(self, kind: Hashable) -> tuple[int, int]:
        """How many jobs, and their tokens."""
        return self._totals.get(kind, (0, 0))

    def add(self, job: Job, kind: Hashable, now_s: float, wait_s: float) -> None:
        order = job.template
        line = _Line(kind, not job.generated, order.priority, order.tenant)
        place = self._places[job] = _Place(line, order.prompt_tokens, now_s, now_s + wait_s)
        self._lines.setdefault(line, {})[job] = None
        self._count(kind, 1, place.tokens)

    def discard(self, job: Job) -> None:
        if (place := self._places.pop(job, None)) is not None:
            del self._lines[place.line][job]
            if not self._lines[place.line]:
                del self._lines[place.line]
            self._count(place.line.kind, -1, -place.tokens)

    def overdue(self, now_s: float) -> list[Job]:
        return [job for job, place in self._places.items() if place.deadline_s <= now_s]

    def next_up(self) -> tuple[Job, float]:
        """The job that `let_in` would try first, and since when it has waited."""
        job = next(iter(self._lines[min(self._lines, key=self._rank)]))
        return job, self._places[job].since_s

    def let_in(self, try_start: Callable[[Job], bool]) -> None:
        """Broken streams first; then by priority; then the tenant that has least in use."""
        stuck: set[Hashable] = set()
        while lines := [line for line in self._lines if line.kind not in stuck]:
            line = min(lines, key=self._rank)
            job = next(iter(self._lines[line]))
            if try_start(job):
                self.discard(job)
            else:
                stuck.add(line.kind)

    def _rank(self, line: _Line) -> tuple[bool, int, int]:
        return line.is_new, -line.priority, self._shares.tokens(line.tenant)

    def _count(self, kind: Hashable, jobs: int, tokens: int) -> None:
        self.tokens += tokens
        had_jobs, had_tokens = self._totals.pop(kind, (0, 0))
        if had_jobs + jobs:
            self._totals[kind] = had_jobs + jobs, had_tokens + tokens
