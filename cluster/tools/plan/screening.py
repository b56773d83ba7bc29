"""A layout's goodput by arithmetic alone, which is enough to choose the layouts to simulate."""

import math
from dataclasses import replace

from cluster.tools.plan.layout import Layout, UnloadedTimes
from cluster.tools.traffic.summary import GOODPUT_ATTAINMENT
from cluster.tools.traffic.workloads import SHARED_PREFIXES, Workload
from protocol.step_costs import attention_of
from worker.engines.paged.runner import StepWork
from worker.engines.paged.shared_prefixes import spared_readings
from worker.engines.sim.sizes import pool_blocks, token_bytes
from worker.settings import EngineSpec

_BISECTIONS = 14
_STREAM_COUNTS = sorted({round(1.3**power) for power in range(30)})


def rough_goodput_rps(layout: Layout, workload: Workload, unloaded: UnloadedTimes) -> float:
    """For a layout of one decode pool and at most one prefill pool.

    Prefill workers take all the prompts that they can, and decode workers compute the rest.
    """
    slo = layout.config.slo
    ttft_s = slo.first_token_s(unloaded.first_token_s(workload.prompt_tokens)) or math.inf
    engines = {spec.engine.pool.role: spec.engine for spec in layout.pools()}
    prefill, decode = engines.get("prefill"), engines["decode"]
    workers = decode.pool.min_replicas
    batches = _batches(decode, workload)
    tpot_s = (slo.tpot_ms or math.inf) / 1e3

    def keeps_up(rps: float) -> bool:
        local_rps = rps
        if prefill:
            transfer_s = (
                workload.prompt_tokens * token_bytes(prefill) / (layout.link_gb_per_s * 1e9)
            )
            link_rps = min(workers, prefill.pool.min_replicas) / transfer_s
            split_rps = _prompt_rps(
                prefill, _as_cached(prefill, workload, rps), ttft_s - transfer_s
            )
            local_rps -= min(rps, link_rps, split_rps)
        cached = _as_cached(decode, workload, rps)
        decoding_share = 1 - local_rps * _prompt_s(decode, cached) / workers
        tokens_per_s = rps * workload.output_tokens / workers
        return local_rps <= _prompt_rps(decode, cached, ttft_s) and any(
            step_s <= decoding_share * min(tpot_s, streams / tokens_per_s)
            for streams, step_s in batches
        )

    low, high = 0.0, sum(_prompt_rps(each, workload, math.inf) for each in engines.values())
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if keeps_up(middle) else (low, middle)
    # Some requests may miss their objectives, and simulations reach about this much more.
    return low / GOODPUT_ATTAINMENT


def _as_cached(engine: EngineSpec, workload: Workload, rps: float) -> Workload:
    """The workload, with only as much of its shared prefix as this pool finds in its caches."""
    held = engine.pool.min_replicas * _kv_tokens(engine) / max(1, workload.reused_tokens(rps))
    # A cache that is too small loses more than its share of the hits.
    return replace(workload, shared_tokens=round(workload.shared_tokens * min(1, held) ** 2))


def _kv_tokens(engine: EngineSpec) -> int:
    return pool_blocks(engine) * engine.block_tokens


def _prompt_s(engine: EngineSpec, workload: Workload) -> float:
    """One prompt's part of full steps."""
    tokens = max(1, workload.prompt_tokens - workload.shared_tokens)
    prompts = engine.batching.step_tokens / tokens
    attention = round(prompts * attention_of(workload.prompt_tokens - tokens, tokens))
    return engine.timing.step_s(StepWork(0, 0, engine.batching.step_tokens, attention)) / prompts


def _prompt_rps(engine: EngineSpec, workload: Workload, ttft_s: float) -> float:
    """The rate at which few enough prompts wait too long, by the tail of an M/D/c queue."""
    prompt_s, workers = _prompt_s(engine, workload), engine.pool.min_replicas
    if prompt_s >= ttft_s:
        return 0
    queueing = -math.log(1 - GOODPUT_ATTAINMENT) * prompt_s / (2 * workers * (ttft_s - prompt_s))
    return workers / prompt_s / (1 + queueing)


def decode_step_s(engine: EngineSpec, workload: Workload, streams: int) -> float:
    """A step of so many streams, each halfway through its reply."""
    read_tokens = streams * (workload.prompt_tokens + workload.output_tokens // 2)
    if engine.timing.shares_prefixes:
        # The router gathers the streams of each prefix on as few workers as it can.
        groups = math.ceil(SHARED_PREFIXES / max(1, engine.pool.min_replicas))
        prefix_tokens = workload.prompt_tokens - workload.own_tokens
        read_tokens -= groups * spared_readings(streams // groups) * prefix_tokens
    return engine.timing.step_s(StepWork(streams, read_tokens, 0, 0))


def _batches(engine: EngineSpec, workload: Workload) -> list[tuple[int, float]]:
    """Numbers of streams that fit on a worker, each with its step's time."""
    own_tokens = workload.own_tokens + workload.output_tokens
    most = min(engine.batching.max_sequences, _kv_tokens(engine) // own_tokens)
    return [
        (streams, decode_step_s(engine, workload, streams))
        for streams in (*(each for each in _STREAM_COUNTS if each < most), most)
    ]
