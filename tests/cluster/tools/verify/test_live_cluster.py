"""`baton verify` on a live split cluster, with the real model."""

import json
import subprocess

import pytest

from tests.cluster.tools.verify.checkpoints import noise, save_altered
from tests.support.cluster import BATON, run_cluster
from tests.support.smollm import SMOLLM, smollm_folder

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def verify(url, reference, *flags):
    line = [*BATON, "verify", "--url", url, "--reference", reference, "--json", *flags]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def test_it_passes_its_own_weights_and_fails_perturbed_ones(tmp_path):
    perturbed = save_altered(smollm_folder(weights=True), tmp_path / "perturbed", noise(0.01))
    (prompts := tmp_path / "prompts.txt").write_text("The capital of France is\nRivers flow\n")
    with run_cluster(tmp_path, {"dtype": "float32", "router": {"split": "always"}}) as cluster:
        status, found = verify(cluster.url, SMOLLM, "--max-tokens", "16")
        other_status, other = verify(cluster.url, perturbed, "--prompts", prompts)
    assert (status, found["failures"], found["gaps"]) == (0, [], [])
    assert found["reply_tokens"]["tokens"] == 16 * found["prompts"]
    assert found["paths"]["hand_offs"] == found["prompts"]
    assert found["paths"]["transports"] == ["nixl"]
    assert (other_status, other["passed"]) == (1, False)
