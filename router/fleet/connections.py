"""Keeps one stream open to each worker, and gives the dispatcher its frames and its ticks."""

import asyncio
from collections.abc import Callable, Iterable

from protocol.logs import log
from protocol.model import ModelSource, read_tokenizer_digest
from protocol.stream import Stream
from protocol.worker_pb2 import Frame, Hello, Load
from router.dispatch.dispatcher import TICK_S, Dispatcher
from router.fleet.worker_view import WorkerView

# How often the log repeats that a listed worker cannot be reached.
_WARN_AGAIN_S = 60
_READ_TOKENIZER_S = 60


class Connections:
    """Build it on the event loop that is to run it."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        open_stream: Callable[[str], Stream],
        model_key: str = "",
        other_models: Iterable[ModelSource] = (),
    ) -> None:
        """`other_models` are the router's other checkpoints, whose workers are not used."""
        self._model_key = model_key
        self._other_models = {(each.name, each.revision) for each in other_models}
        self._dispatcher = dispatcher
        self._open_stream = open_stream
        self._streams: dict[str, asyncio.Task[None]] = {}
        self._quiet_until_s: dict[str, float] = {}
        # Each model's tokeniser is read once, however many workers run it.
        self._digests: dict[ModelSource, asyncio.Task[str | None]] = {}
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
        try:
            try:
                await self._follow(address)
            except _UnreadTokenizer as unread:
                await self._read_tokenizer(unread.model)
                await self._follow(address)
        finally:
            del self._streams[address]

    async def _follow(self, address: str) -> None:
        stream, tokenizers = self._open_stream(address), self._dispatcher.fleet.tokenizers
        worker: WorkerView | None = None

        def on_frame(frame: Frame) -> None:
            nonlocal worker
            if worker is None:
                # A dead worker stays listed for some seconds, and another may take its port.
                if self._is_of_another_model(frame.hello):
                    raise ConnectionError("that address now belongs to another model's worker")
                if tokenizers and (model := tokenizers.model_to_read(frame.hello)):
                    raise _UnreadTokenizer(model)
                worker = self._dispatcher.add_worker(frame, stream.send)
                self._quiet_until_s.pop(address, None)
            self._dispatcher.on_frame(worker, frame)

        try:
            await stream.run(on_frame)
        except _UnreadTokenizer:
            raise
        except ConnectionError as error:
            self._log_loss(address, worker, error)
        except Exception:
            log.exception("the stream to worker %s failed", address)
        finally:
            if worker is not None:
                self._dispatcher.remove_worker(worker)

    def _is_of_another_model(self, hello: Hello) -> bool:
        if hello.model_key != self._model_key:
            return True
        # The main model has no key, so the workers of an earlier main model look like its own.
        checkpoint = hello.layout.model, hello.layout.revision
        return not hello.model_key and checkpoint in self._other_models

    async def _read_tokenizer(self, model: ModelSource) -> None:
        tokenizers = self._dispatcher.fleet.tokenizers
        assert tokenizers is not None
        if model not in self._digests:
            self._digests[model] = asyncio.create_task(_read_digest(model))
        tokenizers.learn(model, await self._digests[model])

    def _log_loss(self, address: str, worker: WorkerView | None, error: ConnectionError) -> None:
        """A dead worker stays listed for some seconds, and is tried again twice a second."""
        now_s = asyncio.get_running_loop().time()
        if now_s < self._quiet_until_s.get(address, now_s):
            log.debug("still no stream to worker %s: %s", address, error)
            return
        self._quiet_until_s = {each: s for each, s in self._quiet_until_s.items() if s > now_s}
        self._quiet_until_s[address] = now_s + _WARN_AGAIN_S
        if worker and _has_drained(worker.report):
            log.info("worker %s has left", worker.id)
        else:
            log.warning("no stream to worker %s: %s", worker.id if worker else address, error)


class _UnreadTokenizer(Exception):
    def __init__(self, model: ModelSource) -> None:
        self.model = model


async def _read_digest(model: ModelSource) -> str | None:
    try:
        async with asyncio.timeout(_READ_TOKENIZER_S):
            return await asyncio.to_thread(read_tokenizer_digest, model)
    except Exception as error:  # the hub's client passes on those of its HTTP library
        log.warning("cannot read the tokeniser of %s, a worker's model: %r", model.name, error)
        return None


def _has_drained(load: Load) -> bool:
    return load.state in (Load.DRAINING, Load.LEAVING) and not load.active_requests
