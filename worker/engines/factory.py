"""Chooses and builds a pool's engine. Each is imported only if chosen, as some take seconds."""

import dataclasses
from importlib.util import find_spec

from kvtransfer.exchange import Exchange
from worker.engines.interface import Engine
from worker.engines.paged.engine import PagedEngine
from worker.engines.paged.runner import Runner
from worker.settings import EngineName, EngineSpec


def resolve_engine(name: EngineName, has_gpu: bool) -> EngineName:
    """The engine that `auto` stands for on this machine; any other name as it is."""
    if name != "auto":
        return name
    return "trtllm" if has_gpu and find_spec("tensorrt_llm") else "builtin"


def create_engine(spec: EngineSpec, exchange: Exchange) -> Engine:
    spec = dataclasses.replace(spec, name=resolve_engine(spec.name, spec.gpus > 0))
    if spec.name == "trtllm":
        from worker.engines.trtllm.engine import TrtllmEngine

        return TrtllmEngine(spec, exchange)
    return PagedEngine(spec, exchange, _build_runner)


def _build_runner(spec: EngineSpec) -> Runner:
    if spec.name == "sim":
        from worker.engines.sim.runner import SimRunner

        return SimRunner(spec)
    from worker.engines.builtin.runner import BuiltinRunner

    return BuiltinRunner(spec)
