"""Both ends of the stream between a router and a worker.

Each end writes from one task, and batches all that is queued during a write into the next message.
A router's commands are split into several messages if they come to more than 1 MiB.
"""

import asyncio
import itertools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Protocol

import grpc

from protocol import worker_pb2 as pb
from protocol.rpc import Access
from protocol.worker_pb2_grpc import WorkerStub

# How long load and block events may wait for a frame that has to go anyway.
COALESCE_S = 0.05
# A worker with nothing to say sends a frame this often, so that its silence means something.
HEARTBEAT_S = 0.5
_HELLO_TIMEOUT_S = 10
# Each end copies a message whole, and its event loop does nothing else meanwhile.
MESSAGE_BYTES = 1 << 20


class Stream(Protocol):
    """A router's connection to one worker."""

    def send(self, command: pb.Command) -> None:
        """The command must not be changed afterwards."""

    async def run(self, on_frame: Callable[[pb.Frame], None]) -> None:
        """Deliver frames for as long as the stream lasts, then raise ConnectionError."""


class RouterEnd:
    def __init__(self, address: str, access: Access) -> None:
        self._address = address
        self._access = access
        # An order is under its id, and any other command under a negative number.
        self._pending: OrderedDict[int, pb.Command] = OrderedDict()
        self._numbers = itertools.count(-1, -1)
        self._has_pending = asyncio.Event()

    def send(self, command: pb.Command) -> None:
        if command.HasField("start"):
            self._pending[command.start.order_id] = command
        else:
            if (order_id := command.cancel) in self._pending:
                # What waits here then belongs to requests under way, whose bytes are bounded. Both
                # ends count orders, so an empty one goes in its place, which the worker drops.
                self._pending[order_id] = pb.Command(start=pb.WorkOrder(order_id=order_id))
            self._pending[next(self._numbers)] = command
        self._has_pending.set()

    async def run(self, on_frame: Callable[[pb.Frame], None]) -> None:
        # If this router falls behind, the worker then batches tokens into fewer frames, which lets
        # the router catch up.
        async with self._access.open_channel(self._address, reads_ahead=False) as channel:
            call = WorkerStub(channel).Connect(metadata=self._access.metadata)
            try:
                # No write before this: one that crosses a refusal makes gRPC lose the reason.
                async with asyncio.timeout(_HELLO_TIMEOUT_S):
                    hello = await call.read()
                await self._exchange(call, hello, on_frame)
            except grpc.aio.AioRpcError as error:
                raise ConnectionError(error.details()) from None
            except TimeoutError:
                raise ConnectionError(
                    f"the worker did not answer within {_HELLO_TIMEOUT_S} s"
                ) from None
        raise ConnectionError("the worker closed the stream")

    async def _exchange(
        self, call: Any, frame: object, on_frame: Callable[[pb.Frame], None]
    ) -> None:
        writer = asyncio.create_task(self._write(call))
        try:
            while isinstance(frame, pb.Frame):
                on_frame(frame)
                frame = await call.read()
        finally:
            writer.cancel()
            # A failed write fails the read too.
            await asyncio.gather(writer, return_exceptions=True)

    async def _write(self, call: Any) -> None:
        while True:
            await self._has_pending.wait()
            await call.write(self._take_message())

    def _take_message(self) -> pb.Commands:
        message, size_bytes = pb.Commands(), 0
        while self._pending and size_bytes < MESSAGE_BYTES:
            _, command = self._pending.popitem(last=False)
            message.commands.append(command)
            if self._pending:
                size_bytes += command.ByteSize()
        if not self._pending:
            self._has_pending.clear()
        return message


class Session(Protocol):
    """A worker's side of its connection to one router."""

    def handle(self, command: pb.Command) -> None: ...

    def take_frame(self) -> pb.Frame | None:
        """All that is waiting to be sent; None once the stream should end."""

    def close(self) -> None: ...


# Tells the stream that a frame is waiting, and whether it is urgent.
Notify = Callable[[bool], None]


class WorkerEnd:
    """The servicer of `Worker.Connect`."""

    def __init__(self, open_session: Callable[[Notify], Session]) -> None:
        self._open_session = open_session

    async def Connect(self, _requests: object, context: Any) -> None:
        alarm = _Alarm()
        session = self._open_session(alarm.notify)
        reader = asyncio.create_task(self._read(context, session))
        reader.add_done_callback(lambda _: alarm.notify(True))
        try:
            while not reader.done() and (frame := session.take_frame()) is not None:
                await context.write(frame)
                await alarm.wait()
            if reader.done():
                reader.result()
        finally:
            reader.cancel()
            session.close()
            alarm.stop()

    @staticmethod
    async def _read(context: Any, session: Session) -> None:
        while isinstance(message := await context.read(), pb.Commands):
            for command in message.commands:
                session.handle(command)


class _Alarm:
    """Wakes the writer at once for an urgent frame, and otherwise at most once per COALESCE_S.

    The first change after an idle period is sent at once, because other routers route by it.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._ringing = asyncio.Event()
        self._rang_s = self._loop.time()
        self._timer: asyncio.TimerHandle | None = None
        self._heartbeat = self._loop.call_later(HEARTBEAT_S, self._beat)

    def notify(self, urgent: bool) -> None:
        if urgent or self._loop.time() >= self._rang_s + COALESCE_S:
            self._ringing.set()
        elif self._timer is None:
            self._timer = self._loop.call_at(self._rang_s + COALESCE_S, self._ringing.set)

    async def wait(self) -> None:
        await self._ringing.wait()
        self._ringing.clear()
        self._rang_s = self._loop.time()
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def stop(self) -> None:
        self._heartbeat.cancel()

    def _beat(self) -> None:
        self._heartbeat = self._loop.call_later(HEARTBEAT_S, self._beat)
        if self._loop.time() - self._rang_s > HEARTBEAT_S / 2:
            self._ringing.set()
