"""`baton plan` and `baton profile`, as their user runs them."""

import json
import re
import subprocess
import sys

import pytest
import yaml

from benchmarks import llama_70b
from benchmarks.llama_8b import write_config
from cluster.config.file import parse_config
from cluster.config.profiles import read_profile, shipped_profiles
from cluster.render.groups import pin_pools
from cluster.tools import profiler
from cluster.tools.plan.search import counts_between
from protocol.errors import SetupError
from tests.support.cluster import BATON
from worker.engines.paged.runner import StepWork

H100 = "llama-3.1-8b-h100"


@pytest.fixture
def baton(tmp_path):
    def run(command, config, *flags, fails=False):
        (tmp_path / "baton.yaml").write_text(yaml.safe_dump(config))
        line = [*BATON, command, "-c", "baton.yaml", *map(str, flags)]
        done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
        assert bool(done.returncode) == fails, done.stderr
        return done.stderr if fails else done.stdout

    return run


def test_a_trace_is_replayed_on_the_configured_pools_with_no_model_files(baton, tmp_path):
    rows = [
        {"timestamp": 9000 * n, "input_length": 1024 + n, "output_length": 9, "hash_ids": [1, 2]}
        for n in range(1, 5)
    ]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = {"model": "no/such-model", "pools": {"prefill": {}, "decode": {"min_replicas": 2}}}
    flags = ["--trace", "trace.jsonl", "--json"]
    (run,) = json.loads(baton("plan", config, *flags))["runs"]
    assert (run["prefill"], run["decode"], run["completed"], run["rejected"]) == (1, 2, 4, 0)
    assert run["hit_rate"] == pytest.approx(3 * 1024 / (4 * 1024 + 10), abs=1e-5)
    assert run["tpot_ms"]["p50"] == pytest.approx(7, rel=0.01)
    assert run["usd_per_million_tokens"] == pytest.approx(
        9 / 3600 * run["duration_s"] / 4142e-6, 1e-3
    )
    (faster,) = json.loads(baton("plan", config, *flags, "--rate-scale", 3))["runs"]
    assert faster["duration_s"] == pytest.approx(run["duration_s"] / 3, abs=0.1)


@pytest.mark.heavy
def test_a_search_tries_each_ratio_gpu_and_link_and_ends_with_a_configuration(baton, tmp_path):
    slower = json.loads(
        json.dumps(
            {k: getattr(read_profile(H100), k) for k in read_profile(H100).__struct_fields__}
        )
    )
    slower |= {"gpu": "<b>X9</b>", "source": "estimate", "prefill_ms": [[1, 20], [8192, 2000]]}
    (tmp_path / "slow.json").write_text(json.dumps(slower))
    flags = ["--gpus", 2, "--workload", "2k/40", "--rate", 6, "--requests", 30, "--link", "0.1,50"]
    flags += [
        "--profile",
        H100,
        "--profile",
        "slow.json",
        "--price",
        "3,2.5",
        "--html",
        "plan.html",
    ]
    config = {"slo": {"ttft_ms": 300, "tpot_ms": 20}}
    found = json.loads(baton("plan", config, *flags, "--json"))
    assert sorted((run["prefill"], run["decode"]) for run in found["runs"]) == (
        [(0, 2)] * 4 + [(1, 1)] * 8
    )
    chosen = parse_config(found["recommended"]["config"])
    assert (chosen.slo.tpot_ms, sum(pool.min_replicas for pool in chosen.pools.values())) == (20, 2)
    assert H100 in [pool.profile for pool in chosen.pools.values()]
    assert any("<b>X9</b>" in note and "an estimate" in note for note in found["notes"])
    page = (tmp_path / "plan.html").read_text()
    assert page.count("<polyline") == 16
    assert "&lt;b&gt;X9" in page
    assert not re.search(r"<b>X9|<script|https?:|src=|href=", page)


@pytest.mark.heavy
def test_the_report_starts_with_its_conclusion_and_a_configuration_that_loads(baton):
    output = baton("plan", {"sim": {"profile": H100}}, "--workload", "1000/10", "--gpus", 2)
    assert re.search(r"2 unsplit H100 +\d", output)
    link_warning, conclusion, document, _ = output.split("\n\n", 3)
    assert "over TCP" in link_warning
    label = re.match(r"Use (.*?): .* most goodput per dollar", conclusion)[1]
    assert f"* {label} " in output
    assert parse_config(yaml.safe_load(document)).slo.ttft_ms == 500


@pytest.mark.heavy
def test_gpus_are_chosen_from_estimates_and_the_configuration_can_be_deployed(baton, tmp_path):
    model = write_config(tmp_path / "llama-70b", llama_70b.CONFIG)
    (tmp_path / "own.yaml").write_text(
        "{name: X1, memory_gib: 60, memory_gb_per_s: 3000, bf16_tflops: 900, fp8_tflops: 1800}"
    )
    flags = ["--gpu", "L4", "own.yaml", "H200", "--price", "1,0.5,9", "--gpus", 2, "--json"]
    flags += ["--workload", "200/4", "--rate", 2, "--requests", 8, "--set", "slo.tpot_ms=50"]
    nodes = {"prefill": {"hosts": ["10.0.0.2"]}, "decode": {"hosts": ["10.0.0.3"], "gpus": 2}}
    deploy = {"head": {"hosts": ["10.0.0.1"]}, "pools": nodes, "image": "baton:1"}
    found = json.loads(baton("plan", {"deploy": deploy}, model / "config.json", *flags))
    assert found["conclusion"].startswith("Use 1 unsplit X1 TP2: estimated goodput")
    assert {run["step_times"] for run in found["runs"]} == {"estimate"}
    assert any(note.startswith("X1 TP1: cannot run") for note in found["notes"])
    config = found["recommended"]["config"]
    assert (config["model"], config["engine"]) == (str(model), "trtllm")
    pool = config["pools"]["decode"]
    assert (pool["accelerator"], pool["tensor_parallel"], "profile" in pool) == ("X1", 2, False)
    assert pin_pools(parse_config(config)).pools["decode"].gpus_per_worker == 2


@pytest.mark.heavy
def test_configured_pools_are_estimated_on_their_own_gpus_under_a_doubtful_trace(baton, tmp_path):
    rows = [{"timestamp": 10 * n, "input_length": 99, "output_length": 2} for n in range(3)]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pools = {"prefill": {"accelerator": "H100", "tensor_parallel": 4}, "decode": {}}
    config = {"model": str(write_config(tmp_path, llama_70b.CONFIG)), "pools": pools}
    found = json.loads(baton("plan", config, "--gpu", "H200", "--trace", "trace.jsonl", "--json"))
    (run,) = found["runs"]
    assert (run["label"], run["usd_per_hour"]) == ("1 decode H200 TP1 + 1 prefill H100 TP4", 15.75)
    assert "--time-unit s" in found["warnings"][0]


@pytest.mark.parametrize(
    ("config", "workload", "cause"),
    [
        ({}, "200k/10", "need up to 204,810 tokens of context, and a worker has room for 131,072"),
        ({"slo": {"tpot_ms": 2}}, "100/4", "at best 0% of requests meet them"),
    ],
)
@pytest.mark.heavy
def test_a_workload_that_no_layout_can_serve_is_said_to_be_so(baton, config, workload, cause):
    flags = [
        "--workload",
        workload,
        "--rate",
        5,
        "--requests",
        20,
        "--gpus",
        2,
        "--profile",
        H100,
        "--json",
    ]
    found = json.loads(baton("plan", config, *flags))
    assert found["recommended"] is None
    assert re.fullmatch(f"No layout can serve this workload.*{cause}.*", found["conclusion"])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--trace", "absent.jsonl"], "cannot read absent.jsonl"),
        (["--rate", "nan"], "positive numbers"),
        (["--rate-scale", "2"], "needs --trace"),
        (["--profile", "h900"], f"one of: {H100},"),
        (["a/b", "--gpu", "H900"], "known GPUs are A100,"),
        (["--html", "absent/plan.html"], "no folder absent"),
    ],
)
@pytest.mark.heavy
def test_bad_flags_get_one_line(baton, flags, cause):
    assert re.fullmatch(f"baton: .*{cause}.*\n", baton("plan", {}, *flags, fails=True))


@pytest.mark.heavy
def test_a_rate_is_judged_once_the_cluster_has_filled_up(baton):
    # Half a minute of this into an empty worker would all be served in time.
    config = {"slo": {"ttft_ms": 1000}, "pools": {"decode": {"kv_cache_tokens": 100_000}}}
    found = json.loads(baton("plan", config, "--workload", "100/5000", "--rate", 0.9, "--json"))
    assert (found["recommended"], found["runs"][0]["offered_rps"]) == (None, 0.9)


def test_the_report_says_what_tcp_gives_beside_the_link_that_it_assumes(baton):
    report = " ".join(baton("plan", {}, "--workload", "100/5", "--concurrency", 1).split())
    assert re.search(
        r"KV transfer: 50 GB/s .* TCP, for which others have published 0\.5 GB/s", report
    )


def test_planning_imports_neither_ray_nor_torch():
    code = (
        "import sys, cluster.tools.plan.planner; "
        "sys.exit('ray' in sys.modules or 'torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_search_among_many_ratios_closes_in_on_the_best():
    tried = list(range(0, 100, 13))
    while more := counts_between(min(tried, key=lambda n: abs(n - 71)), tried, range(100)):
        tried += more
    assert 71 in tried
    assert len(tried) < 18


@pytest.mark.model
def test_a_profile_of_the_builtin_engine_feeds_the_planner(baton, tmp_path, word_model):
    pool = {"step_tokens": 64, "max_sequences": 4, "kv_cache_tokens": 2048}
    config = {"model": str(word_model), "weights": "random", "pools": {"decode": pool}}
    (tmp_path / "own.json").write_text(baton("profile", config | {"engine": "builtin"}))
    profile = read_profile(str(tmp_path / "own.json"))
    assert (profile.source, profile.kv_cache_tokens) == ("measured", 2048)
    # Keys and values, in 2 layers of 2 heads of 16.
    assert profile.kv_bytes_per_token in (2 * 2 * 2 * 16 * size for size in (2, 4))
    assert [streams for streams, _ in profile.decode_ms] == [1, 2, 4]
    flags = ["--workload", "60/5", "--concurrency", 1, "--json"]
    (run,) = json.loads(baton("plan", config | {"sim": {"profile": "own.json"}}, *flags))["runs"]
    expected_ms = profile.step_s(StepWork(1, 62, 0, 0)) * 1e3
    assert run["tpot_ms"]["p50"] == pytest.approx(expected_ms, rel=0.02)


def test_a_profile_names_the_model_and_not_the_name_that_it_is_served_under(
    word_model, monkeypatch
):
    async def name_only(_spec, model, *_):
        return model

    monkeypatch.setattr(profiler, "_measure", name_only)
    config = {"model": str(word_model), "served_name": "assistant", "engine": "sim"}
    assert profiler.measure_profile(parse_config(config), None, print) == str(word_model)
    shape = parse_config(config | {"weights": "random"})
    assert profiler.measure_profile(shape, None, print) == "assistant"


@pytest.mark.parametrize("name", shipped_profiles())
def test_a_shipped_profile_is_a_measurement_in_which_more_work_takes_longer(name):
    profile = read_profile(name)
    works = [(1, 100, 0, 0), (64, 64_000, 0, 0), (64, 64_000, 2048, 0), (64, 64_000, 2048, 10**7)]
    times_s = [profile.step_s(StepWork(*work)) for work in [*works, (0, 0, 20_000, 0)]]
    assert (profile.source, times_s) == ("measured", sorted(set(times_s)))


def test_a_broken_profile_is_named_with_its_key(tmp_path):
    (path := tmp_path / "p.json").write_text('{"decode_sm": []}')
    with pytest.raises(
        SetupError, match=r"p\.json: unknown key 'decode_sm'; did you mean 'decode_ms'"
    ):
        read_profile(str(path))
