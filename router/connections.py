"""Keeps one stream open to each worker, and gives the dispatcher its frames and its ticks."""

import asyncio
from collections.abc import Callable, Iterable

from protocol.logs import log
from protocol.stream import Stream
from protocol.worker_pb2 import Frame
from router.dispatcher import TICK_S, Dispatcher
from router.fleet.worker_view import WorkerView


class Connections:
    """Build it on the event loop that is to run it."""

    def __init__(self, dispatcher: Dispatcher, open_stream: Callable[[str], Stream]) -> None:
        self._dispatcher = dispatcher
        self._open_stream = open_stream
        self._streams: dict[str, asyncio.Task[None]] = {}
        self._next_tick = asyncio.get_running_loop().call_later(TICK_S, self._tick)

    def connect(self, addresses: Iterable[str]) -> None:
        """Open a stream to each address that has none. Call it again to reopen those that ended."""
        for address in addresses:
            if address not in self._streams:
                self._streams[address] = asyncio.create_task(self._run(address))

    async def close(self) -> None:
        self._next_tick.cancel()
        for stream in self._streams.values():
            stream.cancel()
        await asyncio.gather(*self._streams.values(), return_exceptions=True)

    def _tick(self) -> None:
        self._next_tick = asyncio.get_running_loop().call_later(TICK_S, self._tick)
        self._dispatcher.tick()

    async def _run(self, address: str) -> None:
        stream = self._open_stream(address)
        worker: WorkerView | None = None

        def on_frame(frame: Frame) -> None:
            nonlocal worker
            worker = worker or self._dispatcher.add_worker(frame, stream.send)
            self._dispatcher.on_frame(worker, frame)

        try:
            await stream.run(on_frame)
        except ConnectionError as error:
            log.warning("no stream to worker %s: %s", worker.id if worker else address, error)
        except Exception:
            log.exception("the stream to worker %s failed", address)
        finally:
            del self._streams[address]
            if worker is not None:
                self._dispatcher.remove_worker(worker)
