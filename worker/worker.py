"""Takes routers' orders to the engine, and the engine's reports back to the right routers."""

from kvtransfer.leases import LeaseTable
from protocol import worker_pb2 as pb
from protocol.stream import Notify
from worker.engines.interface import Engine, EngineInfo, Report
from worker.order_check import order_fault
from worker.role import Role

# Bounds what gathers for a router that has stopped reading. Tokens need no bound of their own:
# such a router's orders come to an end, and it sends no more.
_MAX_UNSENT_KEYS = 1_000_000


class Worker:
    """It does no I/O: frames wait in each `RouterSession` until its stream takes them."""

    info: EngineInfo
    hello: pb.Hello

    def __init__(self, engine: Engine, role: Role, leases: LeaseTable) -> None:
        self.engine = engine
        self._role = role
        self._leases = leases
        self._sessions: set[RouterSession] = set()
        self._session_of: dict[int, RouterSession] = {}
        # Kept from the engine's reports, as TensorRT-LLM cannot be asked for a snapshot.
        self._cached_keys: set[int] = set()
        self._next_event = 0

    async def start(self, identity: pb.Hello) -> None:
        self.info = info = await self.engine.start(self._on_report)
        self.hello = pb.Hello(
            role=self._role.name,
            layout=info.layout,
            max_context_tokens=info.max_context_tokens,
            total_blocks=info.total_blocks,
            features=sorted(info.features),
            adapters=info.adapters,
        )
        self.hello.MergeFrom(identity)

    def open_session(self, notify: Notify) -> "RouterSession":
        session = RouterSession(self, notify)
        self._sessions.add(session)
        return session

    def close_session(self, session: "RouterSession") -> None:
        self._sessions.discard(session)
        for order_id in [each for each, owner in self._session_of.items() if owner is session]:
            self.cancel(order_id)
        for order_id in list(session.handed_off):
            self.release(order_id)

    def snapshot(self) -> pb.Snapshot:
        return pb.Snapshot(next_event=self._next_event, keys=self._cached_keys)

    def submit(self, order: pb.WorkOrder, session: "RouterSession") -> None:
        ending = pb.Ending(order_id=order.order_id)
        if order.order_id in self._session_of:
            ending.reason, ending.detail = pb.Ending.FAILED, "the order's id is in use"
        elif fault := order_fault(order, self.info):
            ending.reason, ending.detail = pb.Ending.REJECTED, fault
        elif not self._role.has_room(self.engine.load(), self.info):
            ending.reason, ending.detail = pb.Ending.BUSY, "the queue is full"
        else:
            self._session_of[order.order_id] = session
            self.engine.submit(order)
            return
        session.frame.endings.append(ending)
        session.flush()

    def cancel(self, order_id: int) -> None:
        if self._session_of.pop(order_id, None) is not None:
            self.engine.cancel(order_id)
        # The command may have crossed the order's hand-off on the wire.
        self.release(order_id)

    def release(self, order_id: int) -> None:
        self._leases.release(order_id)

    def _on_report(self, report: Report) -> None:
        session_of = self._session_of
        for start in report.starts:
            session_of[start.order_id].frame.starts.append(start)
        for order_id, token, logprobs in report.tokens:
            session_of[order_id].add_token(order_id, token, logprobs)
        for ending in report.endings:
            session = session_of.pop(ending.order_id)
            session.frame.endings.append(ending)
            if ending.reason == pb.Ending.HANDED_OFF:
                session.handed_off = [
                    each
                    for each in (*session.handed_off, ending.order_id)
                    if self._leases.get(each)
                ]
        event = self._record(report.block_changes) if report.block_changes else None
        for session in self._sessions:
            if event is not None:
                session.add_event(event)
            session.flush()

    def _record(self, changes: dict[int, bool]) -> pb.BlockEvent:
        stored = [key for key, cached in changes.items() if cached]
        removed = [key for key, cached in changes.items() if not cached]
        self._cached_keys.difference_update(removed)
        self._cached_keys.update(stored)
        self._next_event += 1
        return pb.BlockEvent(number=self._next_event - 1, stored=stored, removed=removed)


class RouterSession:
    """One router's commands, and the frame that is gathering for it."""

    def __init__(self, worker: Worker, notify: Notify) -> None:
        self.frame = pb.Frame(hello=worker.hello, snapshot=worker.snapshot())
        # Orders whose leases may still hold, and must end if this router goes away.
        self.handed_off: list[int] = []
        self._worker = worker
        self._notify = notify
        self._order_ids: list[int] = []
        self._token_ids: list[int] = []
        self._unsent_keys = 0
        self._orders_received = 0
        self._closed = False

    def handle(self, command: pb.Command) -> None:
        if self._closed:
            return
        match command.WhichOneof("kind"):
            case "start":
                self._orders_received += 1
                self._worker.submit(command.start, self)
            case "cancel":
                self._worker.cancel(command.cancel)
            case "release":
                self._worker.release(command.release)
            case "snapshot":
                self._resend_snapshot()

    def add_token(self, order_id: int, token: int, logprobs: pb.TokenLogprobs | None) -> None:
        if logprobs is not None:
            logprobs.token_index = len(self._token_ids)
            self.frame.logprobs.append(logprobs)
        self._order_ids.append(order_id)
        self._token_ids.append(token)

    def add_event(self, event: pb.BlockEvent) -> None:
        self._unsent_keys += len(event.stored) + len(event.removed)
        # Past the bound events are dropped; the router sees the gap and asks for a snapshot.
        if self._unsent_keys <= _MAX_UNSENT_KEYS:
            self.frame.events.append(event)

    def flush(self) -> None:
        """Have the frame sent: at once if a client waits for it, else with the next one."""
        self._notify(bool(self._token_ids or self.frame.endings))

    def take_frame(self) -> pb.Frame | None:
        if self._closed:
            return None
        frame, self.frame = self.frame, pb.Frame()
        frame.order_ids.extend(self._order_ids)
        frame.token_ids.extend(self._token_ids)
        frame.load.CopyFrom(self._worker.engine.load())
        frame.orders_received = self._orders_received
        self._order_ids, self._token_ids, self._unsent_keys = [], [], 0
        return frame

    def close(self) -> None:
        self._closed = True
        self._worker.close_session(self)
        self._notify(True)

    def _resend_snapshot(self) -> None:
        del self.frame.events[:]
        self.frame.snapshot.CopyFrom(self._worker.snapshot())
        self._notify(True)
