"""`baton doctor --smoke` as its user runs it, with a real Ray cluster."""

import os
import subprocess
from pathlib import Path

import pytest
import yaml

from cluster.config.file import parse_config
from cluster.tools.doctor.smoke.trial_config import trial_config
from tests.support.cluster import BATON, one_cluster_at_a_time
from tests.support.word_model import save_byte_tokenizer, save_weightless_model
from tests.trtllm_standin import VARIANTS
from tests.worker.engines.trtllm.helpers import save_adapter

STAND_IN = {"PYTHONPATH": os.pathsep.join([str(VARIANTS["1.3"]), str(Path(__file__).parents[5])])}
KEY = "the-key-of-a-tenant"


def doctor(folder, config, env):
    """The exit status, the level of each line by its topic, and the report."""
    (folder / "baton.yaml").write_text(yaml.safe_dump(config))
    command = [*BATON, "doctor", "--smoke", "-c", "baton.yaml"]
    with one_cluster_at_a_time():
        done = subprocess.run(
            command, cwd=folder, env=os.environ | env, stdout=subprocess.PIPE, text=True
        )
    print(done.stdout)
    levels = {line[5:].partition(": ")[0]: line[:4] for line in done.stdout.splitlines()}
    (report,) = folder.glob("baton-smoke-*.txt")
    return done.returncode, levels, report.read_text()


@pytest.mark.slow
def test_a_fleets_configuration_is_tried_on_one_machine(tmp_path, word_model):
    config = {
        "model": str(word_model),
        "engine": "sim",
        "router": {"split": "never", "min_replicas": 3},
        "tenants": [{"name": "web", "api_key_env": "WEB"}],
        "pools": {"gpus": {"role": "auto", "min_replicas": 4, "labels": {"zone": "a"}}},
    }
    status, levels, report = doctor(tmp_path, config, {"WEB": KEY})
    assert status == 0, report
    assert {levels[each] for each in ("start", "hand-off", "cancellation", "cache hit")} == {"pass"}
    assert "pass hand-off" in report
    assert "is ready: sim engine" in report
    assert KEY not in report


@pytest.mark.slow
def test_the_stand_in_passes_with_unequal_pools_and_an_adapter(tmp_path):
    pool = {"gpus_per_worker": 0, "adapters": {"sql": save_adapter(tmp_path / "sql")}}
    ranks = {"tensor_parallel": 2, "engine_args": {"enable_attention_dp": True}}
    model = save_byte_tokenizer(save_weightless_model(tmp_path / "model"))
    config = {"model": str(model), "engine": "trtllm", "weights": "random"}
    config["pools"] = {"prefill": pool, "decode": pool | ranks}
    status, levels, report = doctor(tmp_path, config, STAND_IN)
    assert status == 0, report
    assert [*levels.values()].count("pass") == 7


@pytest.mark.slow
def test_a_worker_that_cannot_start_fails_with_its_cause(tmp_path):
    model = save_weightless_model(tmp_path / "model", architectures=["UnknownForCausalLM"])
    config = {"model": str(model), "engine": "trtllm", "weights": "random"}
    config["pools"] = {"decode": {"gpus_per_worker": 0}}
    status, levels, report = doctor(tmp_path, config, STAND_IN)
    assert (status, levels["start"]) == (1, "fail")
    assert "Unknown architecture" in report.partition("fail start")[2].partition("\n")[0]


def test_the_trial_is_private_and_keeps_what_decides_how_workers_run():
    pools = {
        "prefill": {"min_replicas": 0, "max_replicas": 9, "accelerator": "H100", "step_tokens": 64},
        "decode": {"min_replicas": 4, "tensor_parallel": 2},
        "unused": {"role": "decode", "min_replicas": 0},
    }
    router = {"host": "0.0.0.0", "grpc_port": 8001}
    telemetry = {"otlp_endpoint": "http://127.0.0.1:4318"}
    config = parse_config({"pools": pools, "router": router, "telemetry": telemetry})
    trial = trial_config(config, 20_001, KEY)
    assert {name: pool.most_replicas for name, pool in trial.pools.items()} == {
        "prefill": 1,
        "decode": 1,
    }
    assert (trial.pools["prefill"].step_tokens, trial.pools["decode"].tensor_parallel) == (64, 2)
    assert (trial.router.host, trial.router.public_ports) == ("127.0.0.1", [20_001])
    assert trial.telemetry.otlp_endpoint is None
    assert KEY not in repr(trial)
