"""A worker's connection to one router: the router's commands, and the next frame to send it."""

from typing import TYPE_CHECKING

from protocol import worker_pb2 as pb
from protocol.stream import Notify

if TYPE_CHECKING:
    from worker.worker import Worker

# Bounds what gathers for a router that has stopped reading. Tokens need no bound of their own:
# such a router's orders come to an end, and it sends no more.
_MAX_UNSENT_KEYS = 1_000_000


class RouterSession:
    def __init__(self, worker: "Worker", notify: Notify) -> None:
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
                # A copy, or the order would keep its whole message in memory while it runs.
                order = pb.WorkOrder()
                order.CopyFrom(command.start)
                try:
                    self._worker.submit(order, self)
                except Exception as error:
                    self._worker.fail(order.order_id, self, error)
            case "kv_ready":
                try:
                    self._worker.on_kv_ready(command.kv_ready)
                except Exception as error:
                    self._worker.fail(command.kv_ready.order_id, self, error)
            case "cancel":
                self._worker.cancel(command.cancel)
            case "release":
                self._worker.release(command.release)
            case "drain":
                self._worker.on_drain_request()
            case "snapshot":
                self._add_snapshot()
                self._notify(True)

    def add_token(self, order_id: int, token: int, logprobs: pb.TokenLogprobs | None) -> None:
        if logprobs is not None:
            logprobs.token_index = len(self._token_ids)
            self.frame.logprobs.append(logprobs)
        self._order_ids.append(order_id)
        self._token_ids.append(token)

    def add_event(self, event: pb.BlockEvent) -> None:
        self._unsent_keys += len(event.stored) + len(event.removed)
        self._unsent_keys += len(event.host_stored) + len(event.host_removed)
        # Past the bound events are dropped; the next frame has a snapshot in their place.
        if self._unsent_keys <= _MAX_UNSENT_KEYS:
            self.frame.events.append(event)

    def end(self, order_id: int, reason: pb.Ending.Reason, detail: str) -> None:
        self.frame.endings.add(order_id=order_id, reason=reason, detail=detail)
        self.flush()

    def flush(self, *, urgent: bool = False) -> None:
        """Have the frame sent: at once if a client waits for it, else with the next one."""
        self._notify(urgent or bool(self._token_ids or self.frame.endings))

    def take_frame(self) -> pb.Frame | None:
        if self._closed:
            return None
        if self._unsent_keys > _MAX_UNSENT_KEYS:
            self._add_snapshot()
        frame, self.frame = self.frame, pb.Frame()
        frame.order_ids.extend(self._order_ids)
        frame.token_ids.extend(self._token_ids)
        frame.load.CopyFrom(self._worker.load())
        frame.orders_received = self._orders_received
        self._order_ids, self._token_ids, self._unsent_keys = [], [], 0
        return frame

    def close(self) -> None:
        self._closed = True
        self._worker.close_session(self)
        self._notify(True)

    def _add_snapshot(self) -> None:
        del self.frame.events[:]
        self.frame.snapshot.CopyFrom(self._worker.snapshot())
