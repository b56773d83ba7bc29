"""Takes routers' orders to the engine, and the engine's reports back to the right routers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from kvtransfer.leases import LeaseTable
from protocol import worker_pb2 as pb
from protocol.adapter_ids import current_id, name_in
from protocol.block_keys import blocks_for
from protocol.logs import log, log_internal_error
from protocol.order_size import order_memory_bytes
from protocol.step_costs import LONG_PROMPT_TOKENS, pause_share
from protocol.stream import Notify
from protocol.tokens import order_length, pack_tokens
from worker.engines.interface import Engine, EngineInfo, Report, RoleChangingEngine
from worker.order_check import order_fault
from worker.role import Role
from worker.session import RouterSession
from worker.settings import Batching, RoleName

# For the orders of all routers together. The largest request that the API allows fits.
MAX_ORDER_BYTES = 512 << 20


class Worker:
    """It does no I/O: frames wait in each `RouterSession` until its stream takes them."""

    info: EngineInfo
    hello: pb.Hello
    adapter_ids: Sequence[str]

    def __init__(
        self,
        engine: Engine,
        role: Role,
        leases: LeaseTable,
        role_batching: Mapping[RoleName, Batching] | None = None,
    ) -> None:
        """Only a worker that is given `role_batching` can change its role."""
        self.engine = engine
        # Called when a router passes on an operator's request to replace this worker.
        self.on_drain_request: Callable[[], None] = lambda: None
        self._role = role
        self._role_batching = role_batching or {}
        self._batching: Batching | None = None
        self._leases = leases
        self._state = pb.Load.READY
        self._sessions: dict[RouterSession, None] = {}
        self._session_of: dict[int, RouterSession] = {}
        self._pause_shares: dict[int, float] = {}
        self._order_bytes: dict[int, int] = {}
        self._held_bytes = 0
        # Orders whose prompt another worker is computing.
        self._awaited: dict[int, pb.WorkOrder] = {}
        # Those that the engine has no use for yet, with the tokens and new blocks of their load.
        self._parked: dict[int, tuple[int, int]] = {}
        # Kept from the engine's reports, as TensorRT-LLM cannot be asked for a snapshot.
        self._cached_keys: set[int] = set()
        self._host_keys: set[int] = set()
        self._next_event = 0

    async def start(self, identity: pb.Hello) -> None:
        self.info = info = await self.engine.start(self._on_report)
        self.hello = pb.Hello(
            role=self._role.name,
            layout=info.layout,
            max_context_tokens=info.max_context_tokens,
            total_blocks=info.total_blocks,
            features=sorted(info.features),
        )
        self.hello.MergeFrom(identity)
        self.serve_adapters(info.adapters)
        if self._role_batching:
            self._take_role()

    def change_role(self, role: Role) -> None:
        """Takes effect at once. Its orders, leases and cached blocks stay as they are."""
        if role.name != self._role.name:
            self._role = role
            self._take_role()
            log.info("worker %s is now a %s worker", self.hello.worker_id, role.name)

    def serve_adapters(self, ids: Sequence[str], retired_ids: Iterable[str] = ()) -> None:
        """Routers give new requests the `ids`. The others are for requests that have begun."""
        self.adapter_ids = ids
        self.info = replace(self.info, adapters=(*ids, *retired_ids))
        self.hello.adapters[:] = map(name_in, ids)
        self.hello.adapter_ids[:] = self.info.adapters
        self._send_hello()

    def load(self) -> pb.Load:
        load = self.engine.load()
        load.pause_share = sum(self._pause_shares.values())
        load.routers = len(self._sessions)
        if self._parked:
            tokens, blocks = map(sum, zip(*self._parked.values(), strict=True))
            load.active_requests += len(self._parked)
            load.context_tokens += tokens
            load.wanted_blocks += blocks
        if load.state == pb.Load.READY:
            load.state = self._state
        return load

    def announce(self, state: pb.Load.State) -> None:
        self._state = state
        for session in self._sessions:
            session.flush(urgent=True)

    def snapshot(self) -> pb.Snapshot:
        return pb.Snapshot(
            next_event=self._next_event, keys=self._cached_keys, host_keys=self._host_keys
        )

    def _take_role(self) -> None:
        batching, hello = self._role_batching[self._role.name], self.hello
        hello.role = self._role.name
        hello.step_tokens, hello.max_sequences = batching.step_tokens, batching.max_sequences
        self._fit_batching()
        self._send_hello()

    def _send_hello(self) -> None:
        for session in self._sessions:
            session.frame.hello.CopyFrom(self.hello)
            session.flush(urgent=True)

    def _fit_batching(self) -> None:
        """A new prefill worker takes a decode worker's short steps until its streams have ended."""
        if not self._role_batching:
            return
        has_streams = any(self._pause_shares.values())
        batching = self._role_batching["decode" if has_streams else self._role.name]
        if batching != self._batching:
            assert isinstance(self.engine, RoleChangingEngine)
            self._batching = batching
            self.engine.set_batching(batching)

    # ---- From routers ----

    def open_session(self, notify: Notify) -> RouterSession:
        session = RouterSession(self, notify)
        self._sessions[session] = None
        return session

    def close_session(self, session: RouterSession) -> None:
        self._sessions.pop(session, None)
        for order_id in [each for each, owner in self._session_of.items() if owner is session]:
            self.cancel(order_id)
        for order_id in list(session.handed_off):
            self.release(order_id)

    def submit(self, order: pb.WorkOrder, session: RouterSession) -> None:
        order_id, size_bytes = order.order_id, order_memory_bytes(order)
        if order.adapter:
            # Routers of the first release send an adapter's name.
            order.adapter = current_id(self.hello, order.adapter)
        if not order.packed_tokens and not order.HasField("sampling"):
            # It was cancelled before it left the router, and a cancelled order gets no ending.
            session.flush()
        elif order_id in self._session_of:
            session.end(order_id, pb.Ending.FAILED, "another running order has the same id")
        elif fault := order_fault(order, self.info):
            session.end(order_id, pb.Ending.REJECTED, fault)
        elif self._state != pb.Load.READY:
            session.end(order_id, pb.Ending.BUSY, "the worker is draining")
        elif not self._role.has_room(load := self.load(), self.info):
            session.end(order_id, pb.Ending.BUSY, "the queue is full")
        elif order.HasField("load_limit") and _exceeds(load, order.load_limit):
            session.end(order_id, pb.Ending.CONFLICT, "")
        elif self._held_bytes + size_bytes > MAX_ORDER_BYTES:
            session.end(order_id, pb.Ending.BUSY, "the worker's memory for orders is full")
        else:
            self._session_of[order_id] = session
            self._order_bytes[order_id] = size_bytes
            self._held_bytes += size_bytes
            self._pause_shares[order_id] = pause_share(order)
            self._fit_batching()
            self._accept(order)
            if order.prompt_tokens >= LONG_PROMPT_TOKENS:
                self._tell_other_routers(session)

    def on_kv_ready(self, kv_ready: pb.KvReady) -> None:
        order_id = kv_ready.order_id
        if (order := self._awaited.pop(order_id, None)) is None:
            return
        self._parked.pop(order_id, None)
        order.packed_tokens += pack_tokens([kv_ready.token_id])
        order.ticket, order.awaits_kv = kv_ready.ticket, False
        order.ClearField("kv_source")
        if fault := order_fault(order, self.info):
            self._session_of[order_id].end(order_id, pb.Ending.REJECTED, fault)
            self.cancel(order_id)
        else:
            self.engine.submit(order)

    def cancel(self, order_id: int) -> None:
        if order_id in self._session_of:
            self._forget(order_id)
            if self._parked.pop(order_id, None) is None:
                self.engine.cancel(order_id)
            else:
                self._on_report(Report())
        # The command may have crossed the order's hand-off on the wire.
        self.release(order_id)

    def fail(self, order_id: int, session: RouterSession, error: Exception) -> None:
        """End an order whose command raised, so that the router's other orders go on."""
        log_internal_error(error, worker=self.hello.worker_id)
        self.cancel(order_id)
        session.end(order_id, pb.Ending.FAILED, "the worker could not start the request")

    def release(self, order_id: int) -> None:
        self._leases.release(order_id)

    def _accept(self, order: pb.WorkOrder) -> None:
        if pb.FEATURE_FETCH not in self.info.features:
            order.ClearField("kv_source")
        if order.awaits_kv:
            self._awaited[order.order_id] = order
        if order.awaits_kv and not order.kv_source.blocks:
            tokens = order_length(order) + 1
            new_blocks = blocks_for(tokens, self.info.layout.block_tokens) - order.expected_blocks
            self._parked[order.order_id] = tokens, max(1, new_blocks)
            self._on_report(Report())
        else:
            self.engine.submit(order)

    def _tell_other_routers(self, sender: RouterSession) -> None:
        """Sends the new load at once, or the other routers would count on capacity that is
        taken."""
        for session in self._sessions:
            if session is not sender:
                session.flush(urgent=True)

    def _forget(self, order_id: int) -> RouterSession:
        self._awaited.pop(order_id, None)
        del self._pause_shares[order_id]
        self._fit_batching()
        self._held_bytes -= self._order_bytes.pop(order_id)
        return self._session_of.pop(order_id)

    # ---- From the engine ----

    def _on_report(self, report: Report) -> None:
        session_of = self._session_of
        for start in report.starts:
            session_of[start.order_id].frame.starts.append(start)
        for order_id, token, logprobs in report.tokens:
            session_of[order_id].add_token(order_id, token, logprobs)
        for order_id in report.accepted_drafts:
            session_of[order_id].frame.accepted_drafts.append(order_id)
        for ending in report.endings:
            session = self._forget(ending.order_id)
            session.frame.endings.append(ending)
            if ending.reason == pb.Ending.HANDED_OFF:
                session.handed_off = [
                    each
                    for each in (*session.handed_off, ending.order_id)
                    if self._leases.get(each)
                ]
        event = self._record(report) if report.block_changes or report.host_changes else None
        for session in self._sessions:
            if event is not None:
                session.add_event(event)
            session.flush()

    def _record(self, report: Report) -> pb.BlockEvent:
        event = pb.BlockEvent(number=self._next_event)
        self._next_event += 1
        for changes, keys, stored, removed in (
            (report.block_changes, self._cached_keys, event.stored, event.removed),
            (report.host_changes, self._host_keys, event.host_stored, event.host_removed),
        ):
            if changes:
                keys.update(new := [key for key, cached in changes.items() if cached])
                keys.difference_update(old := [key for key, kept in changes.items() if not kept])
                stored.extend(new)
                removed.extend(old)
        return event


def _exceeds(load: pb.Load, limit: pb.LoadLimit) -> bool:
    return load.queued_tokens > limit.queued_tokens or load.pause_share > limit.pause_share
