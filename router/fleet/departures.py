"""The workers that have lately gone, so that the status can say what became of them."""

from collections import deque
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Literal

from protocol.worker_pb2 import Hello
from router.fleet.worker_view import REPORTED_STATES, WorkerView

# As long as the status page's charts go back.
KEPT_S = 600
_MOST_KEPT = 64


@dataclass(frozen=True)
class Departure:
    hello: Hello
    # `stopped` if the worker was draining, as in a scale-down or an upgrade.
    state: Literal["lost", "stopped"]
    at_s: float


class Departures:
    def __init__(self, clock: Callable[[], float], present: Container[str]) -> None:
        """`present` holds the ids of the connected workers, as they come and go."""
        self._clock = clock
        self._present = present
        self._latest: deque[Departure] = deque(maxlen=_MOST_KEPT)

    def add(self, worker: WorkerView) -> None:
        """Call it while the worker still has the state in which it was last seen."""
        last_state = REPORTED_STATES.get(worker.report.state) if worker.mismatch else worker.state
        was_draining = last_state in ("draining", "leaving")
        state: Literal["lost", "stopped"] = "stopped" if was_draining else "lost"
        self._latest.append(Departure(worker.hello, state, self._clock()))

    def recent(self) -> list[tuple[Departure, float]]:
        """Newest first, each with its age in seconds. A worker that came back is left out."""
        now_s = self._clock()
        last_of = {each.hello.worker_id: each for each in self._latest}
        return [
            (each, now_s - each.at_s)
            for each in sorted(last_of.values(), key=lambda each: -each.at_s)
            if now_s - each.at_s < KEPT_S and each.hello.worker_id not in self._present
        ]
