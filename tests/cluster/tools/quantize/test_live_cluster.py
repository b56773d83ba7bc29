"""The real model, from `baton quantize` to a live split cluster."""

import json
import shutil
import subprocess

import pytest

from tests.cluster.tools.verify.test_live_cluster import verify
from tests.support.cluster import BATON, run_cluster
from tests.support.signing import KeyPair, flip_last_byte
from tests.support.smollm import SMOLLM

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return KeyPair(tmp_path_factory.mktemp("keys"))


@pytest.fixture(scope="module")
def quantized(tmp_path_factory, keys):
    folder = tmp_path_factory.mktemp("models") / "fp8"
    flags = "--format", "fp8", "-o", folder, "--sign", keys.private, "--json"
    done = subprocess.run([*BATON, "quantize", SMOLLM, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(json.loads(done.stdout)["source"]["revision"]) == 40
    return folder


def config_for(folder, keys):
    return {
        "model": str(folder),
        "engine": "builtin",
        "trusted_keys": [str(keys.public)],
        "router": {"split": "always"},
    }


def test_the_signed_checkpoint_is_served_split_and_passes_as_fp8(quantized, keys, tmp_path):
    with run_cluster(tmp_path, config_for(quantized, keys)) as cluster:
        status, found = verify(cluster.url, SMOLLM, "--tolerance", "fp8", "--max-tokens", "24")
    print(json.dumps(found, indent=2))
    assert (status, found["failures"], found["gaps"], found["notes"]) == (0, [], [], [])
    assert found["paths"]["hand_offs"] == found["prompts"]
    # Unquantised weights would be far closer.
    assert found["prompt_tokens"]["mean_logprob_distance"] > 0.2


def test_one_flipped_byte_stops_the_cluster_and_names_the_file(quantized, keys, tmp_path):
    changed = shutil.copytree(quantized, tmp_path / "changed")
    flip_last_byte(changed / "model.safetensors")
    with run_cluster(tmp_path, config_for(changed, keys), wait=False) as cluster:
        assert cluster.process.wait(600) == 1
    last_line = cluster.output.splitlines()[-1]
    print(last_line)
    assert "failed to start" in last_line
    assert "does not match its signature: 'model.safetensors' was changed" in last_line
