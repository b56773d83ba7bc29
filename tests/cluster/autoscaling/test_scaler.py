"""The policy alone, fed with made-up reports."""

import random
from dataclasses import replace

import pytest

from cluster.autoscaling.rules import PoolShape, Rules, Size
from cluster.autoscaling.scaler import Scaler
from cluster.autoscaling.settings import AutoscalingSettings
from cluster.autoscaling.sharing import Claim, share_gpus
from cluster.autoscaling.tracker import STALL_S
from decode.role import DecodeRole
from protocol.demand import Backlog, Capacity, Demand, Flow, PoolDemand

CAPACITY = Capacity(
    step_s=0.01,
    context_token_s=0,
    prefill_token_s=1e-4,
    attention_s=0,
    step_tokens=1 << 40,
    max_sequences=100,
    kv_tokens=100_000,
)


def report(prefill=0.0, decode=0.0, cpu=0.0):
    """With work for so many workers."""
    return Demand(
        {
            "prefill": PoolDemand(Flow(prompt_tokens=prefill * 9999), capacity=CAPACITY),
            "decode": PoolDemand(backlog=Backlog(kv_tokens=decode * 1e5), capacity=CAPACITY),
        },
        cpu,
    )


class Bench:
    """Stands in for Serve: replicas that are asked for run after `start_s`, if they can come."""

    def __init__(self, start_s=0, least_prefill=1, split="auto", **settings):
        shapes = {role: PoolShape(role, 4096, 1) for role in ("prefill", "decode")}
        self.rules = Rules(shapes, split, None, AutoscalingSettings(**settings))
        self.sizes = {name: Size(1, 16, 1, 1) for name in ("prefill", "decode", "router")}
        self.sizes["prefill"] = Size(least_prefill, 16, 1, 1)
        self.start_s = dict.fromkeys(self.sizes, start_s)
        self.changes, self.now_s = [], 0
        self._asked_s = {}
        self._scaler = Scaler()

    def run(self, seconds, *reports):
        for _ in range(seconds):
            self.now_s += 1
            self.verdicts = self._scaler.decide(self.now_s, self.rules, self.sizes, reports)
            for name, (target, _) in self.verdicts.items():
                size = self.sizes[name]
                if target != size.target:
                    self.changes.append((name, target))
                if size.running == size.target:
                    self._asked_s[name] = self.now_s
                is_up = self.now_s - self._asked_s[name] >= self.start_s[name]
                running = target if is_up else min(target, size.running)
                self.sizes[name] = replace(size, target=target, running=running)
        return self.sizes["prefill"].target, self.sizes["decode"].target


def test_a_replica_of_several_ranks_counts_for_as_many_workers():
    bench = Bench()
    bench.rules.pools["decode"] = PoolShape("decode", 4096, 4, workers_per_replica=4)
    assert bench.run(60, report(prefill=6, decode=6)) == (8, 2)
    assert bench.verdicts["decode"].reason.startswith("Load needs 1.5 replicas")


def test_it_jumps_to_the_size_needed_and_counts_replicas_that_are_loading():
    bench = Bench(start_s=300)
    bench.run(200, report(prefill=0.5))
    assert bench.run(1, report(prefill=4.5)) == (6, 1)
    assert "uncached prompt tokens/s" in bench.verdicts["prefill"].reason
    bench.run(400, report(prefill=4.5))
    assert bench.changes == [("prefill", 6)]


def test_a_load_that_hovers_at_a_threshold_changes_the_size_once():
    bench, rng = Bench(), random.Random(0)
    for _ in range(40):
        bench.run(rng.randrange(20, 200), report(decode=2.4 * rng.uniform(0.96, 1.04)))
    assert [change for change in bench.changes if change[1] != 3] == [("decode", 4)]
    assert bench.sizes["decode"].target == 4


def test_it_shrinks_after_a_quiet_period_one_at_a_time_to_what_can_carry_the_load():
    bench = Bench()
    bench.run(10, report(decode=4))
    assert bench.run(115, report(decode=1.4)) == (1, 5)
    assert bench.run(10, report(decode=1.4)) == (1, 4)
    bench.run(600, report(decode=1.4))
    assert [target for _, target in bench.changes] == [5, 4, 3, 2]


def test_replicas_that_are_still_loading_are_cancelled_at_once():
    bench = Bench(start_s=500)
    bench.run(5, report(prefill=6))
    bench.run(130, report())
    assert bench.changes == [("prefill", 8), ("prefill", 1)]


def test_a_steady_rise_is_met_a_cold_start_ahead():
    bench = Bench(start_s=90)
    for second in range(400):
        usage = 4 + second / 60
        bench.run(1, report(prefill=usage))
    assert usage / bench.sizes["prefill"].running <= 0.82


def test_no_report_is_not_idleness():
    bench = Bench()
    bench.run(5, report(prefill=2, decode=2))
    assert bench.run(1000) == (3, 3)
    assert "not known" in bench.verdicts["decode"].reason
    assert bench.run(100, report()) == (3, 3)
    assert bench.run(100, report()) == (1, 1)


def test_while_one_router_is_silent_pools_may_grow_but_not_shrink():
    bench = Bench()
    bench.sizes["router"] = Size(2, 2, 2, 2)
    assert bench.run(5, report(prefill=1), report(prefill=1)) == (3, 1)
    assert bench.run(500, report(decode=2)) == (3, 3)


def test_routers_scale_on_their_own_load():
    bench = Bench()
    bench.run(1, report(cpu=0.95))
    bench.run(300, report(cpu=0.1), report(cpu=0.1))
    assert bench.changes == [("router", 2), ("router", 1)]


@pytest.mark.parametrize(("split", "with_a_trickle"), [("auto", 0), ("always", 1)])
def test_prefill_goes_to_zero_and_comes_back(split, with_a_trickle):
    bench = Bench(least_prefill=0, split=split)
    assert bench.run(200, report()) == (0, 1)
    assert bench.run(200, report(prefill=0.05)) == (with_a_trickle, 1)
    assert bench.run(60, report(prefill=0.5)) == (1, 1)


def test_a_trickle_that_is_too_long_for_decode_wakes_prefill():
    bench, demand = Bench(least_prefill=0), report()
    bench.run(300, demand)
    assert bench.sizes["prefill"].target == 0
    whole_requests = Flow(prompt_tokens=500, output_tokens=1)
    demand.pools["prefill"] = PoolDemand(whole_requests, capacity=CAPACITY)
    assert bench.run(60, demand) == (1, 1)


def test_the_budget_goes_to_the_bottleneck_and_does_not_swing():
    bench, rng = Bench(max_gpus=6), random.Random(0)
    assert bench.run(60, report(prefill=8, decode=0.5)) == (5, 1)
    assert "autoscaling.max_gpus allows 5" in bench.verdicts["prefill"].reason
    assert bench.run(200, report(prefill=4, decode=8)) == (2, 4)
    bench.changes.clear()
    for _ in range(50):
        bench.run(20, report(prefill=4 * rng.uniform(0.9, 1.1), decode=8 * rng.uniform(0.9, 1.1)))
    assert bench.changes == []


def test_a_pool_whose_nodes_never_come_leaves_its_work_and_its_gpus_to_the_rest():
    bench = Bench(max_gpus=8)
    bench.start_s["prefill"] = float("inf")
    assert bench.run(STALL_S - 10, report(prefill=5, decode=0.5)) == (7, 1)
    assert bench.run(60, report(prefill=5, decode=0.5)) == (2, 6)


def test_a_pool_at_zero_is_woken_when_one_like_it_is_at_its_maximum():
    bench = Bench()
    bench.rules.pools["spare"] = PoolShape("prefill", 4096, 1)
    bench.sizes |= {"prefill": Size(1, 1, 1, 1), "spare": Size(0, 4, 0, 0)}
    bench.start_s["spare"] = 90
    bench.run(5, report(prefill=2))
    assert bench.changes == [("spare", 2)]


def test_shares_keep_to_bounds_and_budget():
    rng = random.Random(0)
    for _ in range(2000):
        claims = {}
        for name in "abc":
            least = rng.randrange(3)
            target, wish = rng.randint(least, 8), rng.randint(least, 8)
            size = Size(least, 8, target, rng.randint(0, target))
            usage, gpus = rng.choice([0, rng.uniform(0, 9)]), rng.choice([0, 0.5, 1, 4])
            claims[name] = Claim(size, wish, gpus, usage, usage * 1.2, rng.random() < 0.2)
        budget = sum(c.size.min_replicas * c.worker_gpus for c in claims.values())
        budget += rng.randrange(12)
        counts = share_gpus(claims, budget)
        assert sum(counts[name] * claim.worker_gpus for name, claim in claims.items()) <= budget
        assert all(c.size.min_replicas <= counts[name] <= c.wish for name, c in claims.items())


@pytest.mark.parametrize(
    ("flow", "backlog", "tpot_ms", "workers", "cause"),
    [
        (Flow(output_tokens=30_000), Backlog(), None, 3, "output tokens/s"),
        (Flow(own_context_tokens=2e7), Backlog(), None, 2, "output tokens/s"),
        (Flow(prompt_tokens=10_000), Backlog(), 20, 2, "uncached prompt"),
        (Flow(prompt_tokens=10_000), Backlog(), 5, 1, "uncached prompt"),
        (Flow(), Backlog(kv_tokens=250_000), None, 2.5, "KV"),
        (Flow(), Backlog(streams=400), None, 4, "waiting"),
    ],
)
def test_decode_is_sized_by_what_it_runs_out_of_first(flow, backlog, tpot_ms, workers, cause):
    usage = DecodeRole().usage(flow, backlog, CAPACITY, tpot_ms)
    assert usage.workers == pytest.approx(workers)
    assert cause in usage.cause
