"""Every worker that this router has a stream to, and whether each is fit for work."""

from collections.abc import Callable

from protocol import worker_pb2 as pb
from protocol.layout import layout_mismatch
from protocol.logs import log
from protocol.stream import HEARTBEAT_S
from router.fleet.departures import Departures
from router.fleet.group import Group, group_key
from router.fleet.links import Links
from router.fleet.worker_view import REPORTED_STATES, State, WorkerView

SILENT_AFTER_S = 5 * HEARTBEAT_S


class Fleet:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.workers: dict[str, WorkerView] = {}
        self.groups: dict[bytes, Group] = {}
        self.links = Links(clock)
        self.departures = Departures(clock, self.workers)
        # Those whose streams should go elsewhere, each with the time since when.
        self.to_vacate: dict[WorkerView, float] = {}
        # Of each pool's latest worker, so that it is known while the pool restarts.
        self.context_tokens_of: dict[str, int] = {}
        self._clock = clock
        self._group_of: dict[WorkerView, Group] = {}

    @property
    def ready_workers(self) -> int:
        return sum(len(group.ready) for group in self.groups.values())

    def add(self, first: pb.Frame, send: Callable[[pb.Command], None]) -> WorkerView:
        # A copy, or the snapshot in the same frame would stay in memory with it.
        hello = pb.Hello()
        hello.CopyFrom(first.hello)
        worker = self.workers[hello.worker_id] = WorkerView(hello, send)
        group = self._group_of[worker] = self.groups.setdefault(group_key(hello), Group(hello))
        self.context_tokens_of[hello.pool] = hello.max_context_tokens
        worker.pace = group.pace
        worker.report.CopyFrom(first.load)
        group.add(worker)
        if len(group.members) == 1:
            group.update_pace()
            self._warn_of_mismatch(hello)
        return worker

    def remove(self, worker: WorkerView) -> None:
        self.departures.add(worker)
        worker.state = "lost"
        del self.workers[worker.id]
        self.to_vacate.pop(worker, None)
        group = self._group_of.pop(worker)
        group.remove(worker)
        if not group.members:
            del self.groups[group_key(worker.hello)]
        self.links.forget_stale()

    def update(self, worker: WorkerView, frame: pb.Frame) -> None:
        worker.update(frame)
        worker.heard_at_s = self._clock()
        # A state from a later release is no reason to send it work.
        state = REPORTED_STATES.get(worker.report.state, "draining")
        if state != worker.state:
            self._set_state(worker, state)

    def tick(self, elapsed_s: float) -> None:
        """Silence is counted in ticks, so that a router that was itself held up blames no one."""
        for worker in self.workers.values():
            worker.silent_s += elapsed_s
            if worker.silent_s > SILENT_AFTER_S and worker.state != "silent":
                self._set_state(worker, "silent")
        for group in self.groups.values():
            group.update_pace()

    def _warn_of_mismatch(self, hello: pb.Hello) -> None:
        """Placement keeps them apart, which from outside looks like a pool with no work."""
        for other in (group.hello for group in self.groups.values()):
            if other.role != hello.role and (
                mismatch := layout_mismatch(hello.layout, other.layout)
            ):
                log.warning(
                    "no KV can move between pools %s and %s: %s", hello.pool, other.pool, mismatch
                )

    def _set_state(self, worker: WorkerView, state: State) -> None:
        worker.state = state
        (log.warning if worker.is_unresponsive else log.info)("worker %s is %s", worker.id, state)
        self._group_of[worker].review()
        if worker.is_unresponsive or state == "leaving":
            self.to_vacate[worker] = self._clock()
        else:
            self.to_vacate.pop(worker, None)
