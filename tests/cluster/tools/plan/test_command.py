"""`baton plan` and `baton profile`, as their user runs them."""

import json
import re
import subprocess
import sys

import pytest
import yaml

from cluster.config.file import parse_config
from cluster.config.profiles import read_profile, shipped_profiles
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
def test_the_table_ends_with_a_configuration_that_loads(baton):
    output = baton("plan", {"sim": {"profile": H100}}, "--workload", "1000/10", "--gpus", 2)
    assert re.search(r"2 unsplit H100 +\d", output)
    assert parse_config(yaml.safe_load(output.rpartition("\n\n")[2])).slo.ttft_ms == 500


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
