"""Triton's and Hugging Face's clients, unmodified, against a split cluster with two routers."""

import re
import urllib.request
from pathlib import Path

import pytest

from tests.clients.test_clients import BIN, HERE, run, tokenizer_folder  # noqa: F401 (a fixture)
from tests.support.cluster import run_cluster
from tests.support.smollm import SMOLLM

KEY = "key-of-ops"
PROMPT = "The capital of France is"
# It is the port in the manual's example, and the test has a network of its own.
GRPC_PORT = 8001
CONFIG = {
    "router": {"split": "always", "min_replicas": 2, "grpc_port": GRPC_PORT},
    "api": {"model_aliases": ["ensemble", "dummy"]},
    "tenants": [{"name": "ops", "api_key_env": "OPS_KEY", "admin": True}],
}


def manuals_example():
    """With a key added, since this cluster has tenants."""
    page = Path(HERE.parents[1], "docs", "triton.md").read_text()
    program = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    headers = {"authorization": f"Bearer {KEY}"}
    return program.replace("start_stream(show)", f"start_stream(show, headers={headers})")


@pytest.mark.clients
@pytest.mark.isolated
@pytest.mark.timeout(1200)
@pytest.mark.usefixtures("tokenizer_folder")
def test_tritonclient_and_huggingface_hub(tmp_path):
    with run_cluster(tmp_path, CONFIG, env={"OPS_KEY": KEY}) as cluster:
        client = cluster.client.with_options(api_key=KEY)
        reply = client.completions.create(model=SMOLLM, prompt=PROMPT, max_tokens=12, temperature=0)
        arguments = KEY, PROMPT, reply.choices[0].text
        addresses = f"127.0.0.1:{cluster.port}", f"127.0.0.1:{GRPC_PORT}"
        run(tmp_path, BIN / "python", HERE / "with_tritonclient.py", *addresses, *arguments)
        # In offline mode it would not call even loopback, which is all that the test's network has.
        python = "env", "HF_HUB_OFFLINE=0", BIN / "python"
        run(tmp_path, *python, HERE / "with_huggingface_hub.py", cluster.url, *arguments)
        run(tmp_path, "sh", "-c", '"$0" -c "$1" >printed', BIN / "python", manuals_example())
        assert (tmp_path / "printed").read_text().startswith(reply.choices[0].text)

        routers = client.get("/cluster", cast_to=object)["routers"]
        assert len(routers) == 2
        for router in routers:
            with urllib.request.urlopen(f"http://{router['metrics_address']}/metrics") as response:
                metrics = response.read().decode()
            assert 'route="/inference.GRPCInferenceService/' in metrics
            assert 'outcome="failed"' not in metrics
