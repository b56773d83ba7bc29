"""Simulated: the chat workload on a sine, under our policy and Serve's, beside a clairvoyant.

A full run takes about 15 CPU-minutes for each policy.
"""

import json
import math
import random

from ray.serve._private.common import DeploymentID
from ray.serve.autoscaling_policy import _apply_delay_logic, replica_queue_length_autoscaling_policy
from ray.serve.config import AutoscalingConfig, AutoscalingContext

from benchmarks.figures import argument_parser, save
from cluster.autoscaling.scaler import Scaler, Verdict
from cluster.config.file import parse_config
from cluster.tools.plan.fleet import Elasticity
from cluster.tools.plan.layout import Layout
from cluster.tools.plan.replay import replay
from cluster.tools.traffic.summary import summarise
from cluster.tools.traffic.workloads import WORKLOADS
from protocol.step_costs import attention_of
from worker.engines.paged.runner import StepWork

LOW_RPS, HIGH_RPS, PERIOD_S, COLD_START_S = 20, 100, 1800, 90
CHAT = WORKLOADS["chat"]
BOUNDS = {"min_replicas": 1, "max_replicas": 32}
CONFIG = parse_config(
    {
        "sim": {"profile": "llama-3.1-8b-h100"},
        "slo": {"ttft_ms": 1000, "tpot_ms": 50},
        "pools": {"prefill": BOUNDS, "decode": BOUNDS},
    }
)
LAYOUT = Layout(CONFIG, link_gb_per_s=50)


def rate_rps(at_s):
    return LOW_RPS + (HIGH_RPS - LOW_RPS) * (1 - math.cos(2 * math.pi * at_s / PERIOD_S)) / 2


def sine_requests(seconds):
    """Poisson arrivals at the highest rate, thinned to the sine."""
    rng = random.Random(1)
    requests = CHAT.requests(HIGH_RPS * seconds, HIGH_RPS)
    return [each for each in requests if rng.random() * HIGH_RPS < rate_rps(each.at_s)]


def busy_s():
    """A worker's time for one request when it is full, from the profile and not from the policy."""
    prefill, decode = (spec.engine for spec in LAYOUT.pools())
    prompts = prefill.batching.step_tokens // CHAT.prompt_tokens
    attention = prompts * attention_of(0, CHAT.prompt_tokens)
    prefill_s = prefill.timing.step_s(StepWork(0, 0, prompts * CHAT.prompt_tokens, attention))
    context_tokens = CHAT.prompt_tokens + CHAT.output_tokens // 2
    streams = decode.profile.kv_cache_tokens // context_tokens
    step_s = decode.timing.step_s(StepWork(streams, streams * context_tokens, 0, 0))
    return {"prefill": prefill_s / prompts, "decode": (CHAT.output_tokens - 1) * step_s / streams}


def sized_for(rps):
    full = CONFIG.autoscaling.target_utilization
    return {pool: math.ceil(rps * seconds / full) for pool, seconds in busy_s().items()}


def clairvoyant_gpu_hours(seconds):
    """It asks for each worker one cold start before the rate needs it, and drops it at once after.

    This needs no simulation. Unlike the others, it pays nothing for draining.
    """
    rates = (max(map(rate_rps, range(at_s, at_s + COLD_START_S + 1))) for at_s in range(seconds))
    return round(sum(sum(sized_for(rps).values()) for rps in rates) / 3600, 3)


class ServeDefault:
    """Serve's own policy and delays, told of every request on a worker as if by a handle."""

    def __init__(self):
        self._config = AutoscalingConfig(**BOUNDS)
        self._states = {pool: {} for pool in CONFIG.pools}
        self._ongoing = {pool: [] for pool in CONFIG.pools}

    def decide(self, now_s, rules, sizes, reports):
        verdicts = {}
        for pool, size in sizes.items():
            config, demand = self._config, reports[0].pools[pool]
            self._ongoing[pool].append(demand.requests + demand.held.streams)
            recent = self._ongoing[pool][-int(config.look_back_period_s) :]
            context = AutoscalingContext(
                *(DeploymentID(pool), pool, None, size.running, size.target, []),
                *(sum(recent) / len(recent), 0, None, None, size.min_replicas, size.max_replicas),
                *({}, None, None, now_s, config),
            )
            wish, _ = replica_queue_length_autoscaling_policy(context)
            count, self._states[pool] = _apply_delay_logic(
                math.ceil(wish), size.target, config, self._states[pool], _now=now_s
            )
            count = min(max(count, size.min_replicas), size.max_replicas)
            verdicts[pool] = Verdict(count, "ongoing requests")
        return verdicts


POLICIES = {"baton": Scaler, "serve_default": ServeDefault}


def run(policy, seconds):
    elasticity = Elasticity(COLD_START_S, POLICIES[policy], sized_for(LOW_RPS))
    outcomes = replay(LAYOUT, sine_requests(seconds), elasticity=elasticity)
    summary = summarise(outcomes, CONFIG.slo.tpot_ms)
    return {
        "requests": len(outcomes),
        "slo_attainment": summary.slo_attainment,
        "rejected": summary.rejected,
        "failed": summary.failed,
        "ttft_p99_ms": summary.ttft_ms.p99,
        "tpot_p99_ms": summary.tpot_ms.p99,
        "gpu_hours": round(sum(elasticity.gpu_hours.values()), 3),
        "sizes": {
            pool: " ".join(
                f"{step.at_s:.0f}s:{step.to_replicas}"
                for step in elasticity.decisions
                if step.pool == pool
            )
            for pool in CONFIG.pools
        },
    }


def main():
    parser = argument_parser("autoscaling", __doc__)
    parser.add_argument(
        "--policy", choices=POLICIES, action="append", help="keeps the others' rows"
    )
    parser.add_argument("--seconds", type=int, default=PERIOD_S, help="how much of the sine")
    arguments = parser.parse_args()
    results = {name: run(name, arguments.seconds) for name in arguments.policy or POLICIES}
    figures = {"simulated": True, "seconds": arguments.seconds, "policies": {}}
    if arguments.output.exists():
        earlier = json.loads(arguments.output.read_text())
        figures = earlier if earlier["seconds"] == arguments.seconds else figures
    figures["policies"] |= results
    figures["clairvoyant_gpu_hours"] = clairvoyant_gpu_hours(arguments.seconds)
    save(figures, arguments.output)


if __name__ == "__main__":
    main()
