"""A split cluster on Ray, over the stand-in for each release line."""

import json
import os
import signal
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

from tests.support.cluster import BATON, run_cluster
from tests.support.waiting import wait_until
from tests.support.word_model import ids_of
from tests.trtllm_standin import VARIANTS
from tests.trtllm_standin.model import greedy_reply
from tests.worker.engines.trtllm.helpers import save_adapter

PROMPT = " ".join(f"w{token}" for token in range(100, 200))


def expected_tokens(count):
    return greedy_reply(ids_of(PROMPT), count)


@pytest.mark.parametrize("line", VARIANTS)
def test_a_split_cluster_serves_and_outlives_a_decode_worker(tmp_path, word_model, line):
    pool = {"gpus_per_worker": 0, "adapters": {"sql": save_adapter(tmp_path / "sql")}}
    config = {
        "model": str(word_model),
        "served_name": "words",
        "engine": "trtllm",
        "weights": "random",
        "router": {"split": "always"},
        "pools": {"prefill": pool | {"tensor_parallel": 4}, "decode": pool},
    }
    path = os.pathsep.join([str(VARIANTS[line]), str(Path(__file__).parents[2])])
    with run_cluster(tmp_path, config, env={"PYTHONPATH": path}) as cluster:

        def complete(model="words", **options):
            return cluster.client.completions.create(
                model=model, prompt=PROMPT, temperature=0, **{"max_tokens": 16} | options
            )

        cold = complete()
        assert ids_of(cold.choices[0].text) == expected_tokens(16)
        assert (cold.baton["transport"], cold.baton["transferred_tokens"]) == ("nixl", 100)
        assert cold.baton["prefill_worker"].startswith("prefill")

        wait_until(lambda: all(worker["cached_blocks"] >= 3 for worker in cluster.workers()))
        assert complete().usage.prompt_tokens_details.cached_tokens == 96

        adapted = complete("sql")
        assert adapted.choices[0].text != cold.choices[0].text
        assert adapted.usage.prompt_tokens_details.cached_tokens == 0
        cluster.wait_until_idle()

        stream = iter(complete(max_tokens=1500, stream=True))
        chunks = [next(stream) for _ in range(5)]
        os.kill(cluster.workers("decode")[0]["pid"], signal.SIGKILL)
        chunks += stream
        assert ids_of("".join(each.choices[0].text for each in chunks)) == expected_tokens(1500)
        assert chunks[-1].baton["migrations"] == 1


@pytest.mark.slow
def test_each_attention_rank_is_a_worker_and_they_are_replaced_together(tmp_path, word_model):
    ranks = {"tensor_parallel": 2, "engine_args": {"enable_attention_dp": True}}
    pools = {"prefill": {"gpus_per_worker": 0}, "decode": {"gpus_per_worker": 0} | ranks}
    config = {"model": str(word_model), "served_name": "words", "engine": "trtllm"}
    config |= {"weights": "random", "router": {"split": "always"}, "pools": pools}
    path = os.pathsep.join([str(VARIANTS["1.3"]), str(Path(__file__).parents[2])])
    with run_cluster(tmp_path, config, env={"PYTHONPATH": path}) as cluster:
        first, second = cluster.workers("decode")
        assert first["pid"] == second["pid"]
        assert [each["ready_workers"] for each in cluster.get("/v1/cluster")["pools"]] == [1, 1]

        drain = [*BATON, "drain", second["id"], "--url", cluster.url]
        subprocess.run(drain, check=True)
        wait_until(lambda: len(cluster.workers("decode")) == 2)
        assert first["pid"] not in {each["pid"] for each in cluster.workers()}
        reply = cluster.client.completions.create(model="words", prompt=PROMPT, temperature=0)
        assert ids_of(reply.choices[0].text) == expected_tokens(16)
        assert reply.baton["transferred_tokens"] == 100


@pytest.mark.slow
def test_the_librarys_log_stays_out_of_a_profile(tmp_path, word_model):
    pools = {"decode": {"gpus_per_worker": 0, "max_sequences": 4}}
    config = {"model": str(word_model), "engine": "trtllm", "weights": "random", "pools": pools}
    (tmp_path / "baton.yaml").write_text(json.dumps(config | {"max_context_tokens": 512}))
    path = os.pathsep.join([str(VARIANTS["1.3"]), str(Path(__file__).parents[2])])
    command = [*BATON, "profile", "-c", tmp_path / "baton.yaml"]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "[TensorRT-LLM]" in done.stderr
    assert yaml.safe_load(done.stdout)["engine"].startswith("trtllm")


@pytest.mark.skipif(find_spec("tensorrt_llm") is not None, reason="TensorRT-LLM is installed")
def test_without_the_library_serve_says_how_to_install_it(word_model):
    command = [*BATON, "serve", str(word_model), "--engine", "trtllm"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode != 0
    assert "pip install 'baton-serve[trtllm]'" in done.stderr
