"""Keeps one stream open to each worker, and tells the dispatcher what comes over it."""

import asyncio
from collections.abc import Iterable

from protocol.logs import log
from protocol.rpc import Access
from protocol.stream import RouterEnd
from protocol.worker_pb2 import Frame
from router.dispatcher import Dispatcher
from router.worker_view import WorkerView


class Connections:
    def __init__(self, dispatcher: Dispatcher, access: Access) -> None:
        self._dispatcher = dispatcher
        self._access = access
        self._streams: dict[str, asyncio.Task[None]] = {}

    def connect(self, addresses: Iterable[str]) -> None:
        """Open a stream to each address that has none. Call it again to reopen those that ended."""
        for address in addresses:
            if address not in self._streams:
                self._streams[address] = asyncio.create_task(self._run(address))

    async def close(self) -> None:
        for stream in self._streams.values():
            stream.cancel()
        await asyncio.gather(*self._streams.values(), return_exceptions=True)

    async def _run(self, address: str) -> None:
        stream = RouterEnd(address, self._access)
        worker: WorkerView | None = None

        def on_frame(frame: Frame) -> None:
            nonlocal worker
            worker = worker or self._dispatcher.add_worker(frame.hello, stream.send)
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
