"""Other projects' clients, unmodified, against a live cluster that splits the real model."""

import json
import os
import shutil
import subprocess
import urllib.request
from pathlib import Path

import pytest

from tests.support.cluster import run_cluster
from tests.support.smollm import SMOLLM, smollm_folder

HERE = Path(__file__).parent
BIN = HERE.parents[1] / ".venv-clients" / "bin"
KEY = "unused"
CONFIG = {"router": {"split": "always"}}
# They have no network here in any case, and need not wait to find that out.
NO_LOOK_UPS = {
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
REQUESTS, OUTPUT_TOKENS = 6, 8


@pytest.fixture
def tokenizer_folder():
    """As a fixture it also runs outside the namespace, where the model can be downloaded."""
    return smollm_folder(weights=True)


def run(folder, *command):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | NO_LOOK_UPS
    env["HF_HUB_CACHE"] = str(folder / "hub")
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]


def cache_the_tokenizer_alone(folder, snapshot):
    """aiperf takes a tokeniser only from a hub cache, and refuses one that it knows is partial."""
    repository = folder / "hub" / snapshot.parents[1].name
    weights = shutil.ignore_patterns("*.safetensors")
    shutil.copytree(snapshot, repository / "snapshots" / snapshot.name, ignore=weights)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)


def run_aiperf(folder, url, endpoint):
    options = (
        f"--model {SMOLLM} --url {url} --api-key {KEY} --endpoint-type {endpoint} --streaming "
        "--no-gpu-telemetry --no-server-metrics --ui none --use-server-token-count "
        f"--extra-inputs ignore_eos:true --isl 64 --osl {OUTPUT_TOKENS} --concurrency 2 "
        f"--request-count {REQUESTS} --artifact-dir {endpoint}"
    )
    run(folder, BIN / "aiperf", "profile", "--tokenizer", SMOLLM, *options.split())
    return json.loads((folder / endpoint / "profile_export_aiperf.json").read_text())


# One test, because the cluster has to start inside the test's namespace.
@pytest.mark.clients
@pytest.mark.isolated
@pytest.mark.timeout(1200)
def test_langchain_litellm_and_aiperf(tmp_path, tokenizer_folder):
    cache_the_tokenizer_alone(tmp_path, tokenizer_folder)
    with run_cluster(tmp_path, CONFIG) as cluster:
        for script in ("with_langchain.py", "with_litellm.py"):
            run(tmp_path, BIN / "python", HERE / script, f"{cluster.url}/v1", KEY, SMOLLM)
        for endpoint in ("chat", "completions"):
            report = run_aiperf(tmp_path, cluster.url, endpoint)
            assert (report["request_count"]["avg"], report["error_summary"]) == (REQUESTS, [])
            assert report["output_sequence_length"]["avg"] == OUTPUT_TOKENS
        request = urllib.request.Request(f"{cluster.url}/metrics", headers={"X-Request-Id": "mine"})
        with urllib.request.urlopen(request) as response:
            assert response.headers.get_all("X-Request-Id") == ["mine"]
            metrics = response.read().decode()
    assert 'outcome="ok",route="/v1/responses"' in metrics
    assert 'outcome="failed"' not in metrics
