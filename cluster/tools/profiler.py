"""`baton profile`: times a real engine's steps, through the interface that its worker uses."""

import asyncio
import dataclasses
import random
import secrets
import statistics
import time
from collections.abc import Callable
from itertools import count, pairwise

import msgspec

from cluster.config.blueprint import ROLES, draw_blueprint
from cluster.config.model_files import fetch_weights
from cluster.config.preflight import (
    check_blueprint,
    check_engines_installed,
    check_gpus,
    check_memory,
)
from cluster.config.schema import Config
from cluster.hardware import available_host_bytes, local_gpus, usable_cores
from protocol import worker_pb2 as pb
from protocol.errors import SetupError
from protocol.rpc import Access
from protocol.step_costs import attention_of
from protocol.tokens import pack_tokens
from worker.engines.interface import Engine, EngineInfo, Report
from worker.engines.registry import engine_definition
from worker.engines.sim.profile import Profile
from worker.server import WorkerServer, WorkerSpec
from worker.settings import Batching

_REPEATS = 3
_DECODE_STEPS = 24
_SHORT_PROMPT_TOKENS = 4
# No larger size is tried once one has taken this long, which keeps a CPU to about a minute.
_LONG_PREFILL_S = 1.0
_LONG_STEP_S = 0.25
# The time to spend on each of the two measurements at long context.
_LONG_CONTEXT_S = 4.0
_LONG_CONTEXT_STREAMS = 32
_LONG_PROMPT_TOKENS = 65_536


def measure_profile(config: Config, pool_name: str | None, say: Callable[[str], None]) -> Profile:
    """Profiles one worker of the named pool (by default the last), alone on this machine."""
    owners = {name: model for model in config.by_model().values() for name in model.pools}
    name = pool_name or list(owners)[-1]
    if name not in owners:
        raise SetupError(f"there is no pool {name!r}; the pools are: {', '.join(owners)}")
    config = msgspec.structs.replace(owners[name], tenants=[])
    pool = msgspec.structs.replace(config.pools[name], min_replicas=1, max_replicas=None)
    config = msgspec.structs.replace(config, pools={name: pool})
    check_engines_installed(config)
    gpus = local_gpus()
    blueprint = draw_blueprint(config, len(gpus))
    check_blueprint(blueprint)
    check_gpus(blueprint, gpus)
    check_memory(blueprint, gpus, available_host_bytes())
    (spec,) = blueprint.pools
    if blueprint.needs_weights:
        fetch_weights(spec.engine.model)
    if spec.engine.gpus or engine_definition(spec.engine.name).is_simulated:
        # A profile serves for both roles.
        batching = Batching(
            pool.step_tokens or max(role.batching.step_tokens for role in ROLES.values()),
            spec.engine.batching.max_sequences,
        )
        spec = dataclasses.replace(spec, engine=dataclasses.replace(spec.engine, batching=batching))
    device = gpus[0].name if spec.engine.gpus else f"CPU, {usable_cores()} cores"
    # A served name can outlive its model, so it labels only a shape with random weights.
    model = config.main_name if config.weights == "random" else config.model
    return asyncio.run(_measure(spec, model, device, say))


async def _measure(
    spec: WorkerSpec, model: str, device: str, say: Callable[[str], None]
) -> Profile:
    engine = spec.engine
    role = ROLES[engine.pool.first_role]
    server = WorkerServer(spec, role, "127.0.0.1", Access(secrets.token_hex()))
    try:
        say(f"Loading the model on the {engine.name} engine ({device})")
        probe = _Probe(server.engine)
        info = await probe.start()
        say("Timing prefill")
        prefill_ms, attention_ns = await _time_prefill(probe, engine.batching.step_tokens)
        say("Timing decode")
        tokens_per_s = prefill_ms[-1][0] / max(prefill_ms[-1][1], 1e-3) * 1e3
        decode_ms, context_token_ns = await _time_decode(probe, engine.batching, tokens_per_s)
    finally:
        await server.close()
    definition = engine_definition(engine.name)
    if min(len(prefill_ms), len(decode_ms)) < 2:
        raise SetupError(
            "the pool is too small to be profiled: raise its step_tokens, max_sequences, "
            "max_context_tokens or kv_cache_tokens"
        )
    return Profile(
        # Older releases can then still read a profile that needs neither of the newer keys.
        format=2 if probe.expert_fraction or info.shares_prefixes else 1,
        model=model,
        gpu=device,
        engine=f"{engine.name}, KV in {info.layout.kv_dtype}",
        source="estimate" if definition.is_simulated else "measured",
        gpus_per_worker=engine.gpus or 1,
        max_context_tokens=info.max_context_tokens,
        kv_cache_tokens=probe.pool_tokens,
        kv_bytes_per_token=max(1, definition.kv_bytes_per_token(engine, info)),
        decode_ms=decode_ms,
        prefill_ms=prefill_ms,
        context_token_ns=round(context_token_ns, 3),
        attention_ns=round(attention_ns, 4),
        expert_fraction=probe.expert_fraction,
        shares_prefixes=info.shares_prefixes,
    )


class _Probe:
    info: EngineInfo
    expert_fraction: float

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._rng = random.Random(0)
        self._order_ids = count(1 << 40)
        # When each report with tokens came, and how many it had.
        self._outputs: list[tuple[float, int]] = []
        self._endings: asyncio.Queue[pb.Ending] = asyncio.Queue()

    @property
    def pool_tokens(self) -> int:
        return self.info.total_blocks * self.info.layout.block_tokens

    async def start(self) -> EngineInfo:
        self.info = await self._engine.start(self._on_report)
        self.expert_fraction = self._engine.load().step_costs.expert_fraction
        return self.info

    async def first_token_s(self, tokens: int, repeats: int = _REPEATS) -> float:
        samples_s = []
        for _ in range(repeats):
            began_s = await self._run(1, tokens, 1)
            samples_s.append(self._outputs[0][0] - began_s)
        return statistics.median(samples_s)

    async def step_s(self, streams: int, prompt_tokens: int, max_tokens: int) -> float:
        """While all the streams decode, and nothing else runs."""
        await self._run(streams, prompt_tokens, max_tokens)
        gaps_s = [b[0] - a[0] for a, b in pairwise(self._outputs) if min(a[1], b[1]) >= streams]
        if not gaps_s:
            raise SetupError(f"the engine never ran {streams} streams in one step")
        return statistics.median(gaps_s)

    async def _run(self, orders: int, prompt_tokens: int, max_tokens: int) -> float:
        """Runs the orders, and returns the time at which they were submitted."""
        prepared = [
            pb.WorkOrder(
                order_id=next(self._order_ids),
                packed_tokens=pack_tokens(
                    self._rng.choices(range(self.info.vocab_size), k=prompt_tokens)
                ),
                prompt_tokens=prompt_tokens,
                sampling=pb.Sampling(max_tokens=max_tokens, temperature=1),
            )
            for _ in range(orders)
        ]
        self._outputs.clear()
        began_s = time.perf_counter()
        for order in prepared:
            self._engine.submit(order)
        for _ in prepared:
            if (ending := await self._endings.get()).reason != pb.Ending.LENGTH:
                raise SetupError(f"the engine failed while it was profiled: {ending.detail}")
        return began_s

    def _on_report(self, report: Report) -> None:
        if report.tokens:
            self._outputs.append((time.perf_counter(), len(report.tokens)))
        for ending in report.endings:
            self._endings.put_nowait(ending)


async def _time_prefill(probe: _Probe, step_tokens: int) -> tuple[list[tuple[int, float]], float]:
    most_tokens = min(probe.info.max_context_tokens - 1, _LONG_PROMPT_TOKENS)
    times_s: dict[int, float] = {}
    for tokens in _sizes(2 if probe.expert_fraction else 8, min(step_tokens, most_tokens), probe):
        times_s[tokens] = await probe.first_token_s(tokens)
        if times_s[tokens] > _LONG_PREFILL_S and len(times_s) > 1:
            break
    # A prompt several times the largest takes longer for each token by its attention alone.
    size = max(times_s, default=1)
    multiple = min(most_tokens // size, int(_LONG_CONTEXT_S / times_s.get(size, 1)))
    attention_s = 0.0
    if multiple > 1:
        more_s = await probe.first_token_s(multiple * size, repeats=1) - multiple * times_s[size]
        more_attention = attention_of(0, multiple * size) - multiple * attention_of(0, size)
        attention_s = max(0, more_s / more_attention)
    curve = [(n, _ms(each_s - attention_of(0, n) * attention_s)) for n, each_s in times_s.items()]
    return curve, attention_s * 1e9


async def _time_decode(
    probe: _Probe, batching: Batching, prefill_tokens_per_s: float
) -> tuple[list[tuple[int, float]], float]:
    # Streams start a few at a time, and must not end before the last has started.
    max_tokens = _DECODE_STEPS + _LONG_CONTEXT_STREAMS
    room_tokens = max_tokens + 3 * probe.info.layout.block_tokens
    most_streams = min(batching.max_sequences, probe.pool_tokens // (2 * room_tokens))
    times_s: dict[int, float] = {}
    for streams in _sizes(1, most_streams, probe):
        times_s[streams] = await probe.step_s(streams, _SHORT_PROMPT_TOKENS, _DECODE_STEPS)
        if times_s[streams] > _LONG_STEP_S and len(times_s) > 1:
            break
    if not times_s:
        return [], 0
    streams = max(each for each in times_s if each <= _LONG_CONTEXT_STREAMS)
    all_tokens = min(probe.pool_tokens, int(_LONG_CONTEXT_S * prefill_tokens_per_s))
    # At least one prompt then ends in each step.
    prompt_tokens = min(
        min(all_tokens // streams, probe.info.max_context_tokens) - room_tokens,
        batching.step_tokens - streams,
    )
    context_token_s = 0.0
    if prompt_tokens > _SHORT_PROMPT_TOKENS:
        step_s = await probe.step_s(streams, prompt_tokens, _DECODE_STEPS + streams)
        context_token_s = max(0, (step_s - times_s[streams]) / (streams * prompt_tokens))
    short_s = (_SHORT_PROMPT_TOKENS + _DECODE_STEPS / 2) * context_token_s
    return [(n, _ms(each_s - n * short_s)) for n, each_s in times_s.items()], context_token_s * 1e9


def _sizes(least: int, most: int, probe: _Probe) -> list[int]:
    """Powers of two and, from 64 up, where steps grow, the sizes half-way between them.

    The steps of a mixture of experts grow from the start, as each token touches more experts.
    """
    growing_from = 2 if probe.expert_fraction else 64
    powers = [1 << bits for bits in range(most.bit_length())]
    sizes = {*powers, *(each * 3 // 2 for each in powers if each >= growing_from), most}
    return sorted(each for each in sizes if least <= each <= most)


def _ms(seconds: float) -> float:
    return round(max(0, seconds) * 1e3, 3)
