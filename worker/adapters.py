"""Changes the LoRA adapters of a worker that is running."""

import asyncio
from collections.abc import Mapping

from protocol.logs import log
from worker.engines.adapter_files import AdapterFiles, find_adapter
from worker.engines.interface import AdapterChangingEngine
from worker.engines.registry import engine_definition
from worker.settings import EngineSpec
from worker.signatures import verify_adapters
from worker.worker import Worker

# How long a replaced or removed adapter is still served to the requests that began with it.
RETIRED_S = 600


def has_live_adapters(spec: EngineSpec) -> bool:
    """Whether the workers can take new adapters. On a GPU, that needs room that was kept free."""
    definition = engine_definition(spec.name)
    is_on_cpu = definition.gpu_use == "optional" and not spec.gpus
    return spec.pool.enable_lora or (is_on_cpu and "enable_lora" in definition.options)


class LiveAdapters:
    def __init__(self, worker: Worker, spec: EngineSpec) -> None:
        self._worker = worker
        self._spec = spec
        self._sources: Mapping[str, str] = spec.pool.adapters
        self._added: dict[str, AdapterFiles] = {}
        self._retired: dict[str, asyncio.TimerHandle] = {}

    async def update(self, sources: Mapping[str, str]) -> None:
        """Serves these adapters from now on. If it raises SetupError, the old ones stay."""
        if sources == self._sources:
            return
        engine = self._worker.engine
        assert isinstance(engine, AdapterChangingEngine)
        await asyncio.to_thread(verify_adapters, sources, self._spec.trusted_keys)
        ids = []
        for name, source in sources.items():
            files = await asyncio.to_thread(find_adapter, self._spec, name, source)
            if self._added.get(files.id) != files:
                await engine.add_adapter(files)
                self._added[files.id] = files
            ids.append(files.id)
        self._sources, before = sources, self._worker.adapter_ids
        if set(ids) == set(before):
            return
        loop = asyncio.get_running_loop()
        for each in self._retired.keys() & ids:
            self._retired.pop(each).cancel()
        for each in set(before).difference(ids):
            self._retired[each] = loop.call_later(RETIRED_S, self._forget, each)
        self._worker.serve_adapters(ids, self._retired)
        log.info("worker %s now serves %s", self._worker.hello.worker_id, ids or "no adapter")

    def _forget(self, adapter_id: str) -> None:
        del self._retired[adapter_id]
        self._worker.serve_adapters(self._worker.adapter_ids, self._retired)
