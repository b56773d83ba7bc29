"""Every worker that this router has a stream to, and whether each is fit for work."""

from collections import Counter
from collections.abc import Callable

from protocol import worker_pb2 as pb
from protocol.layout import layout_mismatch
from protocol.logs import log
from protocol.stream import HEARTBEAT_S
from router.fleet.absent_pools import AbsentPools
from router.fleet.departures import Departures
from router.fleet.evicted_prefixes import EvictedPrefixes
from router.fleet.group import Group, group_key
from router.fleet.links import Links
from router.fleet.tokenizers import Tokenizers
from router.fleet.worker_view import REPORTED_STATES, State, WorkerView

SILENT_AFTER_S = 5 * HEARTBEAT_S


class Fleet:
    def __init__(
        self,
        clock: Callable[[], float],
        tokenizers: Tokenizers | None = None,
        absent: AbsentPools | None = None,
    ) -> None:
        """A simulated router has no tokeniser, and so no `tokenizers` to check workers against."""
        self.tokenizers = tokenizers
        self.workers: dict[str, WorkerView] = {}
        # Placement sees workers only through these. An incompatible worker is in none.
        self.groups: dict[bytes, Group] = {}
        self.links = Links(clock)
        self.evicted = EvictedPrefixes()
        self.departures = Departures(clock, self.workers)
        # Workers whose streams should be migrated, each with the time at which that began.
        self.to_vacate: dict[WorkerView, float] = {}
        self._absent = absent or AbsentPools((), 0, clock)
        self._is_known_unready = False
        self._clock = clock
        self._group_of: dict[WorkerView, Group] = {}

    @property
    def ready_workers(self) -> int:
        return sum(len(group.ready) for group in self.groups.values())

    @property
    def compatible_workers(self) -> int:
        return len(self._group_of)

    def ready_replicas(self) -> dict[str, str]:
        """The pool of each replica that has a ready worker, by the replica's id."""
        ready = (worker for group in self.groups.values() for worker in group.ready)
        return {each.hello.replica_id or each.id: each.hello.pool for each in ready}

    def known(self) -> list[Group]:
        """The groups that have workers, and those of pools that may only be restarting."""
        return [*self.groups.values(), *self._absent.groups()]

    def explain_unready(self) -> str:
        """Why no worker takes requests. Any client may see the message, so it names no model."""
        if self.workers and not self.compatible_workers:
            return "no worker is ready: none of the running workers has this router's tokeniser"
        return "no worker is ready"

    def add(self, first: pb.Frame, send: Callable[[pb.Command], None]) -> WorkerView:
        # A copy, or the snapshot in the same frame would stay in memory with it.
        hello = pb.Hello()
        hello.CopyFrom(first.hello)
        worker = self.workers[hello.worker_id] = WorkerView(hello, send)
        worker.report.CopyFrom(first.load)
        if self.tokenizers and (mismatch := self.tokenizers.mismatch(hello)):
            worker.state, worker.mismatch = "incompatible", mismatch
            log.warning("worker %s gets no requests, because %s", worker.id, mismatch)
            return worker
        self._absent.discard(hello.pool)
        if len(self._join_group(worker).members) == 1:
            self._warn_of_mismatch(hello)
        return worker

    def remove(self, worker: WorkerView) -> None:
        self.departures.add(worker)
        worker.state = "lost"
        del self.workers[worker.id]
        self.to_vacate.pop(worker, None)
        if worker not in self._group_of:
            return
        group = self._leave_group(worker)
        worker.index.clear()
        if all(other.hello.pool != group.hello.pool for other in self.groups.values()):
            self._absent.add(group)
        self.links.forget_stale()

    def update(self, worker: WorkerView, frame: pb.Frame) -> None:
        worker.update(frame)
        for event in frame.events:
            self.evicted.add(event.removed)
        worker.heard_at_s = self._clock()
        if frame.HasField("hello") and frame.hello != worker.hello:
            self._regroup(worker, frame.hello)
        # A state from a later release is no reason to send it work.
        state = REPORTED_STATES.get(worker.report.state, "draining")
        if state != worker.state and not worker.mismatch:
            self._set_state(worker, state)

    def tick(self, elapsed_s: float) -> None:
        """Silence is counted in ticks, so that a router that was itself held up blames no one."""
        for worker in self._group_of:
            worker.silent_s += elapsed_s
            if worker.silent_s > SILENT_AFTER_S and worker.state != "silent":
                self._set_state(worker, "silent")
        for group in self.groups.values():
            group.update_step_costs()
        self._log_readiness()

    def _join_group(self, worker: WorkerView) -> Group:
        hello = worker.hello
        group = self._group_of[worker] = self.groups.setdefault(group_key(hello), Group(hello))
        worker.step_costs = group.step_costs
        group.add(worker)
        self.evicted.total_blocks += hello.total_blocks
        if len(group.members) == 1:
            group.update_step_costs()
        return group

    def _leave_group(self, worker: WorkerView) -> Group:
        group = self._group_of.pop(worker)
        group.remove(worker)
        self.evicted.total_blocks -= worker.hello.total_blocks
        if not group.members:
            del self.groups[group_key(worker.hello)]
        return group

    def _regroup(self, worker: WorkerView, hello: pb.Hello) -> None:
        """For a new role or new adapters. The view keeps its orders, bookings and prefix index."""
        if worker.mismatch:
            worker.hello.CopyFrom(hello)
            return
        self._leave_group(worker)
        worker.hello.CopyFrom(hello)
        self._join_group(worker)

    def _log_readiness(self) -> None:
        """With no worker at all, the cluster may only be starting, or scaled to zero."""
        if self.ready_workers:
            if self._is_known_unready:
                log.info("a worker can take requests again")
            self._is_known_unready = False
        elif self.workers and not self._is_known_unready:
            self._is_known_unready = True
            states = Counter(worker.state for worker in self.workers.values())
            counts = ", ".join(f"{count} {state}" for state, count in sorted(states.items()))
            is_routine = states.keys() <= {"draining", "leaving"}
            (log.info if is_routine else log.warning)("no worker can take requests: %s", counts)

    def _warn_of_mismatch(self, hello: pb.Hello) -> None:
        """Placement never pairs pools whose KV layouts differ, so say why one sits idle."""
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
