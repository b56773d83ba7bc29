"""Chooses and builds a pool's engine."""

import dataclasses
from importlib.util import find_spec

from kvtransfer.exchange import Exchange
from worker.engines.builtin.threaded import ThreadedRunner
from worker.engines.interface import Engine
from worker.engines.paged.engine import PagedEngine
from worker.engines.paged.runner import Runner
from worker.engines.sim.runner import SimRunner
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
    runner: Runner = SimRunner.for_spec(spec) if spec.name == "sim" else ThreadedRunner(spec)
    return PagedEngine(spec, exchange, runner)
