"""Models that share a GPU budget or scale to zero: real routers and workers, in virtual time."""

import json

import pytest
import yaml
from typer.testing import CliRunner

from cluster.autoscaling.rules import Size
from cluster.autoscaling.sharing import Claim, share_gpus
from cluster.cli.app import app
from cluster.config.file import parse_config
from cluster.tools.plan.question import Question
from cluster.tools.plan.several_models import plan_models
from cluster.tools.traffic.traffic import Load, Traffic
from cluster.tools.traffic.workloads import Workload
from protocol.errors import SetupError


def document(least, most, max_gpus, **keys):
    pools = {"decode": {"min_replicas": least, "max_replicas": most, "max_sequences": 4}}
    return {
        "sim": {"step_ms": 100, "prefill_tokens_per_s": 10_000},
        "router": {"max_wait_s": 60, "min_replicas": 2},
        "autoscaling": {"downscale_delay_s": 20, "max_gpus": max_gpus},
        "pools": pools,
        "models": {"chat": {}, "code": {}},
    } | keys


def planned(config, *rates, phase_s=60):
    question = Question(parse_config(config), Traffic(Workload(32, 30)), None, cold_start_s=5)
    report = json.loads(plan_models(question, rates, phase_s).to_json())
    return report, {run["model"]: run for run in report["runs"]}


def size_at(run, at_s, first=0):
    return [first, *(each["to_replicas"] for each in run["decisions"] if each["at_s"] <= at_s)][-1]


@pytest.mark.heavy
def test_gpus_follow_the_load_from_one_model_to_the_other():
    report, runs = planned(document(1, 3, max_gpus=4), "chat=3,0.2", "code=0.2,3")
    sizes = [[size_at(runs[name], at_s, 1) for name in runs] for at_s in (55, 115)]
    assert sizes == [[3, 1], [1, 3]]
    assert report["peak_gpus"] == 4
    assert [run["slo_attainment"] for run in runs.values()] == [1, 1]


@pytest.mark.heavy
def test_a_model_wakes_for_its_first_request_and_sleeps_when_idle():
    _, runs = planned(document(0, 1, max_gpus=2), "chat=0.05,0,0.05", "code=0,0,0.05")
    assert [size_at(runs["chat"], at_s) for at_s in (4, 115, 125)] == [1, 0, 1]
    assert [size_at(runs["code"], at_s) for at_s in (115, 125)] == [0, 1]
    assert [run["slo_attainment"] for run in runs.values()] == [1, 1]
    assert 5_000 < runs["code"]["ttft_ms"]["p99"] < 10_000


@pytest.mark.heavy
def test_an_idle_model_gives_up_the_only_gpu_early_and_a_busy_one_keeps_it():
    config = document(0, 1, max_gpus=1, router={"wake_timeout_s": 30})
    config["autoscaling"]["downscale_delay_s"] = 600
    report, runs = planned(config, "chat=0.5,0", "code=0,0.05")
    assert ([run["slo_attainment"] for run in runs.values()], report["peak_gpus"]) == ([1, 1], 1)
    _, runs = planned(config, "chat=0.5,0.5,0.5", "code=0,0.05,0")
    assert (runs["chat"]["slo_attainment"], runs["code"]["errors"]) == (1, {"not_ready": 3})


def test_a_waking_model_takes_a_busy_models_second_pool_and_keeps_it():
    def claim(model, target, usage):
        return Claim(Size(0, 1, target, target), 1, 1, usage, usage, model=model)

    def claims(prefill, woken):
        of_a = {"prefill": claim("a", prefill, 0.4), "decode": claim("a", 1, 0.7)}
        return of_a | {"woken": claim("b", woken, 0.1)}

    shared = {"prefill": 0, "decode": 1, "woken": 1}
    assert share_gpus(claims(1, 0), 2) == share_gpus(claims(0, 1), 2) == shared


@pytest.mark.heavy
def test_the_command_routes_a_trace_by_its_model_field(tmp_path):
    config = document(1, 1, max_gpus=2, traffic={"either": {"chat": 0.5, "code": 0.5}})
    (tmp_path / "baton.yaml").write_text(yaml.safe_dump(config))
    rows = [
        {"timestamp": 500 * n, "input_length": 40, "output_length": 2, "model": name}
        for n, name in enumerate(["chat"] * 10 + ["either"] * 60)
    ]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["plan", "-c", str(tmp_path / "baton.yaml"), "--trace", str(tmp_path / "trace.jsonl")]
    chat, code = json.loads(CliRunner().invoke(app, [*flags, "--json"]).stdout)["runs"]
    assert chat["completed"] + code["completed"] == 70
    assert 20 <= code["completed"] <= 40
    assert "at most 2 GPUs at once" in CliRunner().invoke(app, flags).stdout


@pytest.mark.parametrize(
    ("rates", "load", "cause"),
    [
        ([], None, "give either --model-rate for each model"),
        ([], Load(rate_rps=1), "names no `model`, but the configuration serves chat, code"),
        (["chat"], None, "as in chat=20,2"),
        (["chat=nan"], None, "as in chat=20,2"),
        (["chat=1,2", "code=1"], None, "the same number of rates"),
        (["chat=1", "chat=2"], None, "given twice"),
        (["chat=1e9"], None, "1 to 1,000,000 requests"),
        (["chta=1"], None, "is for 'chta'"),
    ],
)
def test_a_load_that_cannot_be_planned_is_refused(rates, load, cause):
    question = Question(parse_config(document(1, 1, 2)), Traffic(Workload(32, 30)), load)
    with pytest.raises(SetupError, match=cause):
        plan_models(question, rates, 10)
