"""The planner's simulation, against arithmetic and against the engine that takes every step."""

import pytest

from cluster.config.file import parse_config
from cluster.tools.plan import fast_forward
from cluster.tools.plan.goodput import find_goodput
from cluster.tools.plan.layout import Layout, UnloadedTimes
from cluster.tools.plan.replay import replay
from cluster.tools.traffic.request import Request
from cluster.tools.traffic.summary import summarise
from cluster.tools.traffic.workloads import Workload

TIMING = {"step_ms": 10, "prefill_tokens_per_s": 20_000}
HTTP_S = 0.004


def layout(prefill=0, decode=1, link_gb_per_s=50, pool=None, **config):
    pools = {
        "prefill": {"min_replicas": prefill},
        "decode": {"min_replicas": decode, **(pool or {})},
    }
    return Layout(parse_config({"sim": TIMING, "pools": pools} | config), link_gb_per_s)


def test_one_request_takes_what_its_steps_take():
    (outcome,) = replay(layout(), Workload(4000, 101).requests(1, 1))
    assert outcome.ttft_s == pytest.approx(HTTP_S + 2 * 0.010 + 0.2, abs=0.002)
    assert outcome.tpot_s == pytest.approx(0.010, rel=0.001)


def test_a_request_misses_a_step_that_is_already_planned():
    # Steps of 10 ms are planned 5 ms before they begin. The first also computes a prompt, in 1 ms.
    def wait_ms(at_s):
        requests = [Request(0, ((1, 20),), 20, 100), Request(at_s, ((2, 20),), 20, 1)]
        outcome = max(replay(layout(), requests), key=lambda each: each.sent_s)
        return (outcome.ttft_s - HTTP_S - 0.011) * 1e3

    assert wait_ms(0.105) == pytest.approx(6, abs=1)
    assert wait_ms(0.107) == pytest.approx(4 + 10, abs=1)


def test_a_hand_off_takes_what_its_link_takes():
    split = layout(1, link_gb_per_s=1, router={"split": "always"})
    (outcome,) = replay(split, Workload(4096, 2).requests(1, 1))
    assert outcome.tpot_s == pytest.approx(4096 * 128 * 1024 / 1e9 + 0.010, abs=0.005)


@pytest.mark.parametrize("pool", [{}, {"kv_cache_tokens": 8192}])
@pytest.mark.heavy
def test_strides_give_the_figures_of_single_steps(monkeypatch, pool):
    def run():
        cluster = layout(pool=pool, sim={"profile": "llama-3.1-8b-h100"})
        return summarise(replay(cluster, Workload(1000, 300).requests(60, per_s=2.5)), None)

    strided = run()
    monkeypatch.setattr(fast_forward, "_LONGEST_STRIDE_S", 0)
    stepped = run()
    assert strided.completed == stepped.completed == 60
    assert strided.ttft_ms.mean == pytest.approx(stepped.ttft_ms.mean, rel=0.05)
    assert strided.tpot_ms.mean == pytest.approx(stepped.tpot_ms.mean, rel=0.005)


def test_a_run_repeats_exactly():
    requests = Workload(2000, 20, 1500).requests(100, per_s=30)
    assert replay(layout(1, 2), requests) == replay(layout(1, 2), requests)


def test_kv_placement_hits_more_than_round_robin_where_the_documents_fit_only_together():
    requests = Workload(2100, 5, shared_tokens=2048).requests(400, per_s=10)
    hit_rates = {
        policy: summarise(
            replay(
                layout(0, 4, pool={"kv_cache_tokens": 16_384}, router={"policy": policy}), requests
            ),
            None,
        ).hit_rate
        for policy in ("kv", "round_robin")
    }
    assert hit_rates["kv"] > 0.85 > 0.5 > hit_rates["round_robin"]


@pytest.mark.heavy
def test_goodput_is_near_the_rate_at_which_a_worker_is_always_busy():
    cluster = layout(slo={"ttft_ms": 2000})
    unloaded = UnloadedTimes([spec.engine for spec in cluster.pools()])
    summary = find_goodput(cluster, Workload(2048, 1), unloaded).summary
    assert summary.slo_attainment >= 0.9
    assert summary.goodput_rps == pytest.approx(1 / (0.010 + 2048 / 20_000), rel=0.12)
