"""`role: auto` with real routers and workers, in virtual time."""

import json

import pytest

from cluster.config.file import parse_config
from cluster.tools.plan.fleet import Elasticity, Roles
from cluster.tools.plan.layout import Layout
from cluster.tools.plan.planner import plan
from cluster.tools.plan.question import Question
from cluster.tools.plan.replay import replay
from cluster.tools.traffic.traffic import Load, Traffic
from cluster.tools.traffic.workloads import Workload

pytestmark = pytest.mark.heavy

# Each is work for 2.5 of the four workers.
LONG_PROMPTS = Workload(8000, 8), 3
LONG_OUTPUTS = Workload(32, 400), 5


def configured(routers=1, pools=None, **pool):
    gpus = {"role": "auto", "min_replicas": 4, "max_sequences": 16} | pool
    document = {
        "sim": {"step_ms": 20, "prefill_tokens_per_s": 10_000},
        "router": {"max_wait_s": 60, "min_replicas": routers},
        "pools": {"gpus": gpus} | (pools or {}),
    }
    return parse_config(document)


def run(config, *periods, link_gb_per_s=50, elasticity=None):
    requests = [
        each.at(each.at_s + 45 * number)
        for number, (workload, rps) in enumerate(periods)
        for each in workload.requests(rps * 45, rps)
    ]
    roles = Roles()
    outcomes = replay(Layout(config, link_gb_per_s), requests, roles=roles, elasticity=elasticity)
    assert {each.status for each in outcomes} == {"completed"}
    return roles


def test_the_roles_follow_the_traffic_and_no_worker_is_started():
    elasticity = Elasticity(cold_start_s=8)
    config = configured(routers=3, max_replicas=8)
    roles = run(config, LONG_PROMPTS, LONG_OUTPUTS, elasticity=elasticity)
    assert [each.to_role for each in roles.changes] == 3 * ["prefill"] + 3 * ["decode"]
    assert roles.changes[2].at_s < 30
    assert (roles.prefill_workers, elasticity.decisions) == ({"gpus": 0}, [])


def test_a_pool_that_no_roles_can_help_grows():
    elasticity = Elasticity(cold_start_s=8)
    roles = run(configured(max_replicas=12), (LONG_PROMPTS[0], 6), elasticity=elasticity)
    assert 6 <= elasticity.decisions[-1].to_replicas <= 10
    assert roles.prefill_workers["gpus"] > 4


def test_a_slow_link_is_tried_once():
    roles = run(configured(), *3 * [LONG_PROMPTS], link_gb_per_s=0.1)
    assert [each.to_role for each in roles.changes] == 3 * ["prefill"] + 3 * ["decode"]


def test_it_prefills_for_a_decode_pool_too():
    config = configured(pools={"decode": {"min_replicas": 2}})
    assert run(config, (LONG_PROMPTS[0], 4)).prefill_workers == {"gpus": 3}


def test_a_plan_reports_the_roles_and_why():
    question = Question(configured(), Traffic(LONG_PROMPTS[0], 90), Load(rate_rps=3))
    report = json.loads(plan(question).to_json())
    (only,) = report["runs"]
    assert (only["label"], only["prefill"], only["decode"]) == ("4 auto", 3, 1)
    assert any(only["role_changes"][0]["reason"] in note for note in report["notes"])
    assert report["recommended"]["config"]["pools"]["gpus"]["role"] == "auto"
