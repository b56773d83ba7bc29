"""The policy with real routers and workers, in virtual time."""

import json

import pytest

from cluster.config.file import parse_config
from cluster.tools.plan.fleet import Elasticity
from cluster.tools.plan.layout import Layout
from cluster.tools.plan.planner import plan
from cluster.tools.plan.question import Question
from cluster.tools.plan.replay import replay
from cluster.tools.traffic.request import Request
from cluster.tools.traffic.traffic import Load, Traffic
from cluster.tools.traffic.workloads import Workload

LONG_PROMPTS = Workload(8000, 4), 2
LONG_OUTPUTS = Workload(32, 400), 4


def configured(split="auto", pools=None, **keys):
    sized = {"prefill": {"max_replicas": 8}, "decode": {"max_replicas": 8, "max_sequences": 16}}
    document = {
        "sim": {"step_ms": 20, "prefill_tokens_per_s": 10_000},
        "router": {"split": split, "max_wait_s": 60, "min_replicas": 2},
        "autoscaling": {"downscale_delay_s": 10},
        "pools": sized | (pools or {}),
    }
    return parse_config(document | keys)


def run(config, workload, rps, seconds=25, link_gb_per_s=50):
    """The load, and then a quiet time that one last request ends."""
    last = Request(seconds + 70, ((0, 8),), 8, 2)
    requests = [*workload.requests(rps * seconds, rps), last]
    elasticity = Elasticity(cold_start_s=8)
    outcomes = replay(Layout(config, link_gb_per_s), requests, elasticity=elasticity)
    return [each.status for each in outcomes], elasticity.decisions


@pytest.mark.parametrize(
    ("split", "load", "pool"),
    [
        ("auto", LONG_PROMPTS, "prefill"),
        ("always", LONG_PROMPTS, "prefill"),
        ("never", LONG_PROMPTS, "decode"),
        ("auto", LONG_OUTPUTS, "decode"),
        ("always", LONG_OUTPUTS, "decode"),
    ],
)
@pytest.mark.heavy
def test_only_the_bottleneck_grows_and_it_drains_on_the_way_down(split, load, pool):
    statuses, decisions = run(configured(split), *load)
    assert {each.pool for each in decisions} == {pool}
    assert decisions[0].at_s < 10
    sizes = [each.to_replicas for each in decisions]
    top = sizes.index(max(sizes))
    assert sizes == sorted(sizes[:top]) + list(range(max(sizes), 0, -1))
    assert 2 <= max(sizes) <= 5
    assert set(statuses) == {"completed"}


def test_refused_requests_count_as_demand():
    statuses, decisions = run(configured("always", slo={"ttft_ms": 1500}), Workload(8000, 4), 6)
    assert statuses.count("rejected") > 10
    assert max(each.to_replicas for each in decisions if each.at_s < 12) >= 6


def test_prompts_that_a_slow_link_keeps_on_decode_workers_grow_that_pool():
    _, decisions = run(configured(), *LONG_PROMPTS, seconds=40, link_gb_per_s=0.2)
    assert "decode" in {each.pool for each in decisions}


def test_a_prefill_pool_at_zero_wakes_and_sleeps_again():
    config = configured(pools={"prefill": {"min_replicas": 0, "max_replicas": 4}})
    statuses, decisions = run(config, *LONG_PROMPTS)
    assert {each.pool for each in decisions} == {"prefill"}
    assert (decisions[0].from_replicas, decisions[-1].to_replicas) == (0, 0)
    assert set(statuses) == {"completed"}


def test_a_plan_reports_the_decisions_and_what_they_cost():
    def planned(cold_start_s):
        traffic = Traffic(LONG_PROMPTS[0], 60)
        config = configured("always", pools={"prefill": {"max_replicas": 2}})
        question = Question(config, traffic, Load(rate_rps=2), cold_start_s=cold_start_s)
        return json.loads(plan(question).to_json())

    report = planned(1)
    (quick,), (slow,) = report["runs"], planned(20)["runs"]
    (decision,) = quick["decisions"]
    gpu_s = 3 * quick["duration_s"] - decision["at_s"]
    assert quick["gpu_hours"] == pytest.approx(gpu_s / 3600, rel=0.01)
    assert quick["usd_per_hour"] == pytest.approx(3 * gpu_s / quick["duration_s"], rel=0.01)
    assert any(decision["reason"] in note for note in report["notes"])
    assert quick["ttft_ms"]["mean"] < slow["ttft_ms"]["mean"]
