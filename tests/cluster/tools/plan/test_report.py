"""A report says first what must be known, and recommends only what it has grounds for."""

from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from cluster.config.file import parse_config, read_config
from cluster.config.profiles import read_profile
from cluster.tools.plan.caveats import link_warnings, worker_warnings, wrong_timing
from cluster.tools.plan.layout import Layout
from cluster.tools.plan.planner import plan
from cluster.tools.plan.question import Question
from cluster.tools.report.output import show
from cluster.tools.report.page import render_page
from cluster.tools.traffic.traffic import Load, Traffic
from cluster.tools.traffic.workloads import Workload

H100 = "llama-3.1-8b-h100"
EXAMPLE_70B = Path(__file__).parents[4] / "deploy/examples/trtllm-70b-fp8.yaml"
SHARED_NODE = {"prefill": {"share_nodes_with": "decode"}, "decode": {"max_nodes": 1}}


def planned(config):
    return plan(Question(config, Traffic(Workload(100, 4), 4), Load(rate_rps=2), profiles=[H100]))


def test_a_profile_of_another_model_is_named_at_the_top_and_nothing_is_recommended(capsys):
    report = planned(read_config(EXAMPLE_70B))
    show(report, as_json=False, html_file=None)
    first_line = capsys.readouterr().out.splitlines()[0]
    assert "Llama-3.3-70B-Instruct-FP8, but the profile is of Llama-3.1-8B" in first_line
    assert (report.details["recommended"], report.config_yaml, report.best) == (None, None, None)
    assert any("has 4 GPUs for each worker" in each for each in report.warnings)
    page = render_page(report)
    assert page.index("but the profile is of") < page.index("No layout is") < page.index("<table")


@pytest.mark.parametrize(
    ("model", "is_same"),
    [
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", True),
        ("/models/llama3.1_8b/snapshots/0e9e", True),
        ("meta-llama/Llama-3.1-70B", False),
        ("meta-llama/Llama-3.2-1B", False),
        ("Qwen/Qwen3-8B", False),
    ],
)
def test_a_profile_is_of_a_model_whose_name_has_its_words(model, is_same):
    layout = Layout(parse_config({"model": model, "sim": {"profile": H100}}), 50)
    assert bool(wrong_timing([layout], names_model=True)) != is_same


def warnings_with_profile(keys, **changes):
    profile = msgspec.structs.replace(read_profile(H100), **changes)
    config = parse_config({"model": "a/Big-70B", "pools": {"decode": {}}} | keys)
    return worker_warnings([Layout(config, 50, {"decode": profile})])


def test_a_profile_that_has_only_the_served_name_is_doubted():
    (warning,) = warnings_with_profile({"served_name": "assistant"}, model="assistant")
    assert "only if it was measured on a/Big-70B" in warning
    assert not warnings_with_profile({"served_name": "big-70b"}, model="a/Big-70B")


def test_a_profile_of_several_gpus_does_not_pass_for_a_worker_with_one():
    (warning,) = warnings_with_profile({}, gpus_per_worker=4)
    assert "has 1 GPU for each worker, but its profile is of a worker with 4" in warning
    for keys in ({"engine": "sim"}, {"pools": {"decode": {"tensor_parallel": 4}}}):
        assert not warnings_with_profile(keys, gpus_per_worker=4)
    assert not warnings_with_profile({}, gpus_per_worker=0.5)


def test_a_recommendation_that_could_not_be_served_says_so_first():
    report = planned(parse_config({"engine": "vllm", "pools": {"gpus": {"role": "auto"}}}))
    assert "would refuse" in report.warnings[0]
    assert "role: auto needs engine" in report.warnings[0]


def test_a_named_model_is_not_planned_on_placeholder_step_times():
    (reason,) = wrong_timing([Layout(parse_config({"model": "a/b"}), 50)], names_model=True)
    assert "no profile of a/b" in reason


def test_a_recommendation_names_a_model_and_claims_no_slo_that_was_not_set():
    report = planned(parse_config({}))
    assert report.details["recommended"]["config"]["model"] == "meta-llama/Llama-3.1-8B-Instruct"
    assert "sets no `slo`" in report.conclusion
    assert "meet the SLOs" not in report.conclusion


def test_the_page_marks_and_plots_a_winner_that_has_the_least_goodput():
    report = planned(parse_config({}))
    best = report.best
    best.details["usd_per_hour"] = 1000
    others = [
        replace(best, label=f"other {n}", details=best.details | {"usd_per_hour": 1})
        for n in range(9)
    ]
    report.runs = [*others, best]
    page = render_page(report)
    assert f"{best.label} (recommended)" in page
    assert best.label in page[page.index('class="legend"') :]


@pytest.mark.parametrize(
    ("keys", "link_gb_per_s", "cause"),
    [
        ({}, 50, "several nodes without RDMA"),
        ({"deploy": {"rdma": True}, "transfer": {"transport": "grpc"}}, 12, "transport is grpc"),
        ({}, 0.5, None),
        ({"deploy": {"rdma": True}}, 50, None),
        ({"deploy": {"pools": SHARED_NODE}}, 50, None),
        ({"pools": {"decode": {"min_replicas": 2}}}, 50, None),
    ],
)
def test_a_link_that_the_deployment_would_not_have_is_warned_of(keys, link_gb_per_s, cause):
    warnings = link_warnings([Layout(parse_config(keys), link_gb_per_s)])
    assert [cause in each for each in warnings] == ([True] if cause else [])
