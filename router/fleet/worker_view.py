"""What a router knows of one worker."""

import operator
from collections import deque
from collections.abc import Callable
from typing import Literal, NamedTuple

from protocol import worker_pb2 as pb
from protocol.step_costs import assumed_step_costs, decode_step_s, prefill_s
from router.fleet.prefix_index import PrefixIndex

State = Literal["ready", "draining", "leaving", "stuck", "silent", "lost", "incompatible"]

REPORTED_STATES: dict[int, State] = {
    pb.Load.READY: "ready",
    pb.Load.DRAINING: "draining",
    pb.Load.LEAVING: "leaving",
    pb.Load.STUCK: "stuck",
}


class Booking(NamedTuple):
    """Load that this router has sent to a worker, and that its reports do not yet show."""

    queued_tokens: int
    queued_attention: int
    context_tokens: int
    blocks: int
    pause_share: float


class WorkerView:
    """Its load is the worker's last report, which covers every router, plus our bookings."""

    def __init__(self, hello: pb.Hello, send: Callable[[pb.Command], None]) -> None:
        self.id = hello.worker_id
        self.hello = hello
        self.send = send
        self.index = PrefixIndex()
        self.report = pb.Load()
        # Why it cannot read this router's token ids. If set, its state is `incompatible`.
        self.mismatch = ""
        # `Fleet` maintains these four. The step costs are shared by the worker's whole group.
        self.state: State = "ready"
        self.silent_s = 0.0
        self.heard_at_s = 0.0
        self.step_costs = assumed_step_costs()
        self._in_flight: deque[Booking] = deque()
        self._booked = Booking(0, 0, 0, 0, 0)
        self.orders_received = 0

    @property
    def is_unresponsive(self) -> bool:
        return self.state in ("stuck", "silent", "lost")

    @property
    def requests(self) -> int:
        return self.report.active_requests + len(self._in_flight)

    @property
    def queued_tokens(self) -> int:
        return self.report.queued_tokens + self._booked.queued_tokens

    @property
    def queued_attention(self) -> int:
        return self.report.queued_attention + self._booked.queued_attention

    @property
    def context_tokens(self) -> int:
        return self.report.context_tokens + self._booked.context_tokens

    @property
    def read_tokens(self) -> int:
        """The part of `context_tokens` that a step reads, where shared prefixes are read once."""
        return self.context_tokens - self.report.unread_tokens

    def unread_tokens(self, cached_blocks: int) -> int:
        """How much of a new stream's context the worker's steps would not have to read.

        A router cannot tell which cached blocks the running streams use. The stream is taken to
        save what those save on average, as far as its own prefix is cached there.
        """
        if not (unread_tokens := self.report.unread_tokens):
            return 0
        cached_tokens = cached_blocks * self.hello.layout.block_tokens
        return min(cached_tokens, unread_tokens // max(1, self.report.active_requests))

    @property
    def streams(self) -> int:
        """About how many it decodes in a step. A prompt to be handed off books no context."""
        return self.requests if self.context_tokens else 0

    @property
    def decode_step_s(self) -> float:
        return decode_step_s(self.step_costs, self.read_tokens, self.streams)

    def prefill_s(self, tokens: int, attention: int) -> float:
        """What these prompt tokens would add to its steps."""
        costs = self.step_costs
        streams = self.streams if costs.experts_s else 0
        return prefill_s(costs, tokens, attention, streams, self.hello.step_tokens)

    @property
    def pause_share(self) -> float:
        return self.report.pause_share + self._booked.pause_share

    @property
    def free_blocks(self) -> int:
        """Negative if orders wait for blocks."""
        claimed = self.report.used_blocks + self.report.wanted_blocks + self._booked.blocks
        return self.hello.total_blocks - claimed

    def start(self, command: pb.Command, booking: Booking) -> int:
        """Send an order, and return its number. Its booking ends with the report that has it."""
        self._in_flight.append(booking)
        self._booked = Booking(*map(operator.add, self._booked, booking))
        self.send(command)
        return self.orders_received + len(self._in_flight)

    def update(self, frame: pb.Frame) -> None:
        self.silent_s = 0
        if frame.HasField("snapshot"):
            self.index.restore(frame.snapshot)
        for event in frame.events:
            if not self.index.apply(event):
                self.send(pb.Command(snapshot=True))
        # A copy, or the whole frame would stay in memory with it.
        self.report = pb.Load()
        self.report.CopyFrom(frame.load)
        while self.orders_received < frame.orders_received:
            self.orders_received += 1
            self._booked = Booking(*map(operator.sub, self._booked, self._in_flight.popleft()))
