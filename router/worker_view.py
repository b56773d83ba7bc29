"""What a router knows of one worker."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from protocol import worker_pb2 as pb
from router.prefix_index import PrefixIndex


@dataclass(slots=True)
class Booking:
    """Load that this router has decided to give a worker, and that its reports do not yet show."""

    tokens: int
    blocks: int
    open: bool = True


class WorkerView:
    """Its load is the worker's last report, which covers every router, plus our open bookings."""

    def __init__(self, hello: pb.Hello, send: Callable[[pb.Command], None]) -> None:
        self.id = hello.worker_id
        self.hello = hello
        self.send = send
        self.index = PrefixIndex()
        self.report = pb.Load()
        self.connected = True
        self._booked_requests = 0
        self._booked_tokens = 0
        self._booked_blocks = 0
        # Of orders that are sent, and not yet known to be received.
        self._in_flight: deque[Booking] = deque()
        self._orders_received = 0

    @property
    def requests(self) -> int:
        return self.report.active_requests + self._booked_requests

    @property
    def queued_tokens(self) -> int:
        return self.report.queued_tokens + self._booked_tokens

    @property
    def free_blocks(self) -> int:
        """Negative if orders wait for blocks."""
        claimed = self.report.used_blocks + self.report.wanted_blocks + self._booked_blocks
        return self.hello.total_blocks - claimed

    def book(self, tokens: int, blocks: int) -> Booking:
        self._booked_requests += 1
        self._booked_tokens += tokens
        self._booked_blocks += blocks
        return Booking(tokens, blocks)

    def unbook(self, booking: Booking) -> None:
        if booking.open:
            booking.open = False
            self._booked_requests -= 1
            self._booked_tokens -= booking.tokens
            self._booked_blocks -= booking.blocks

    def start(self, command: pb.Command, booking: Booking) -> None:
        """Send an order. Its booking ends with the first report that accounts for it."""
        self._in_flight.append(booking)
        self.send(command)

    def update(self, frame: pb.Frame) -> None:
        if frame.HasField("snapshot"):
            self.index.restore(frame.snapshot)
        for event in frame.events:
            if not self.index.apply(event):
                self.send(pb.Command(snapshot=True))
        # A copy, or the whole frame would stay in memory with it.
        self.report = pb.Load()
        self.report.CopyFrom(frame.load)
        while self._orders_received < frame.orders_received:
            self._orders_received += 1
            self.unbook(self._in_flight.popleft())
