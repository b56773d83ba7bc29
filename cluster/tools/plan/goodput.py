"""The highest rate of a synthetic workload at which a layout meets its objectives."""

import math
from copy import deepcopy

from cluster.tools.plan.fleet import Roles
from cluster.tools.plan.layout import Layout, UnloadedTimes
from cluster.tools.plan.replay import replay
from cluster.tools.plan.screening import decode_step_s
from cluster.tools.report.report import Run
from cluster.tools.traffic.summary import GOODPUT_ATTAINMENT
from cluster.tools.traffic.workloads import Workload
from protocol.step_costs import attention_of
from router.placement.placement import Placement
from worker.engines.paged.runner import StepWork
from worker.engines.sim.sizes import pool_blocks
from worker.settings import EngineSpec

_PRECISION = 1.015
_LEAST_COUNTED = 400
_MOST_COUNTED = 20_000
# A run lasts this many times the TTFT objective, so that a slowly growing queue shows.
_OBJECTIVES = 12
# Below this share of the estimate, no rate is any use.
_HOPELESS = 0.01
_MOST_RUNS = 14
_LEAST_CONCURRENCY = 0.01
# The role policy gets this much traffic, whichever is less, before a steady state is measured.
_SETTLING_S, _SETTLING_REQUESTS = 180, 6000


def find_goodput(
    layout: Layout,
    workload: Workload,
    unloaded: UnloadedTimes,
    policy: type[Placement] | None = None,
    near_rps: float | None = None,
) -> Run:
    """The run at that rate; if there is none, the last one tried."""
    estimate_rps, _ = estimate_capacity(layout, workload, unloaded)
    best: Run | None = None
    good_rps, bad_rps, rps = 0.0, math.inf, near_rps or estimate_rps
    roles = _settled_roles(layout, workload, rps, unloaded, policy)
    for attempt in range(_MOST_RUNS):
        run = steady_run(layout, workload, rps, unloaded, policy, roles)
        attainment = run.summary.slo_attainment
        if attainment >= GOODPUT_ATTAINMENT:
            best, good_rps = run, rps
        else:
            bad_rps = rps
        if bad_rps <= good_rps * _PRECISION or bad_rps < estimate_rps * _HOPELESS:
            break
        if good_rps and bad_rps < math.inf:
            rps = math.sqrt(good_rps * bad_rps)
        else:
            # Attainment tells how far off the rate is, but only while it is near.
            factor = min(max((attainment / GOODPUT_ATTAINMENT) ** 0.5, 0.7), 1.1) ** (attempt + 1)
            rps *= max(factor, _PRECISION) if good_rps else min(factor, 1 / _PRECISION)
    return best or run


def steady_run(
    layout: Layout,
    workload: Workload,
    rps: float,
    unloaded: UnloadedTimes,
    policy: type[Placement] | None = None,
    settled: Roles | None = None,
) -> Run:
    """The cluster fills up for a request's life, and stays full until the last counted one ends."""
    roles = deepcopy(settled or _settled_roles(layout, workload, rps, unloaded, policy))
    estimate_rps, life_s = estimate_capacity(layout, workload, unloaded)
    # Near capacity the counts do not follow the rate, so that runs compare request for request.
    basis_rps = estimate_rps if 0.5 < rps / estimate_rps < 1.5 else rps
    warming = min(math.ceil(basis_rps * (life_s + workload.ramp_up_s)), _MOST_COUNTED)
    objective_s = layout.config.slo.first_token_s(unloaded.first_token_s(workload.prompt_tokens))
    least = max(warming, _LEAST_COUNTED, math.ceil(basis_rps * _OBJECTIVES * (objective_s or 0)))
    counted = range(warming, warming + min(least, _MOST_COUNTED))
    # Below this rate requests never overlap, so simulating longer gaps would only waste time.
    arrival_rps = max(rps, _LEAST_CONCURRENCY / life_s)
    requests = workload.requests(counted.stop + 3 * warming, arrival_rps, counted)
    outcomes = replay(layout, requests, unloaded=unloaded, policy=policy, roles=roles)
    run = Run.of("", outcomes, layout.config.slo.tpot_ms, rps)
    if layout.changes_roles:
        run.details = roles.details()
    return run


def _settled_roles(
    layout: Layout,
    workload: Workload,
    rps: float,
    unloaded: UnloadedTimes,
    policy: type[Placement] | None,
) -> Roles:
    """The roles at which `role: auto` pools arrive under this traffic, from no prefill worker.

    A measured run lasts seconds, so it starts from these. The role policy goes on running in it.
    """
    roles = Roles()
    if layout.changes_roles:
        requests = workload.requests(min(math.ceil(rps * _SETTLING_S), _SETTLING_REQUESTS), rps)
        replay(layout, requests, unloaded=unloaded, policy=policy, roles=roles)
    return Roles(roles.prefill_workers)


def estimate_capacity(
    layout: Layout, workload: Workload, unloaded: UnloadedTimes
) -> tuple[float, float]:
    """Roughly the rate that its GPUs could carry if nothing were wasted, and a request's life."""
    engines = [spec.engine for spec in layout.pools()]
    rps = longest_step_s = 0.0
    for engine in engines:
        busy_s, step_s = _request_cost(engine, workload, layout.config.slo.tpot_ms)
        rps += engine.pool.min_replicas / busy_s
        longest_step_s = max(longest_step_s, step_s)
    first_token_s = unloaded.first_token_s(workload.prompt_tokens)
    return rps, 2 * first_token_s + workload.output_tokens * longest_step_s


def _request_cost(
    engine: EngineSpec, workload: Workload, tpot_ms: float | None
) -> tuple[float, float]:
    """A worker's time for each request, at the largest batch allowed; and its time a token."""
    context_tokens = workload.prompt_tokens + workload.output_tokens // 2
    new_tokens = max(1, workload.prompt_tokens - workload.shared_tokens)
    attention = attention_of(workload.prompt_tokens - new_tokens, new_tokens)
    prefill_s = engine.timing.step_s(StepWork(0, 0, new_tokens, attention))
    fitting = (
        pool_blocks(engine) * engine.block_tokens // (context_tokens - workload.shared_tokens + 1)
    )
    objective_s = (tpot_ms or math.inf) / 1e3
    streams = max(1, min(engine.batching.max_sequences, fitting))
    while True:
        step_s = decode_step_s(engine, workload, streams)
        if step_s <= objective_s or streams == 1:
            break
        streams = streams * 9 // 10
    busy_s = max(prefill_s + workload.output_tokens * step_s / streams, 1e-4)
    return busy_s, min(busy_s * streams / workload.output_tokens, max(objective_s, step_s))
