"""Baton as its users get it: installed into a new environment, far from the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cluster import plant_shadowing_modules, run_cluster
from tests.support.smollm import SMOLLM

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
CHECKOUT = Path(__file__).parents[2]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_serves_from_a_folder_with_modules_of_our_names(tmp_path, source):
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "-o", tmp_path, CHECKOUT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        requirement = f"git+{CHECKOUT.as_uri()}"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    programs = tmp_path / "venv/bin"
    # Only torch is pinned, so that a machine that has its wheel need not fetch another.
    (torch,) = [
        line for line in (CHECKOUT / "constraints.txt").read_text().split() if "torch==" in line
    ]
    subprocess.run([programs / "pip", "install", "--no-compile", torch, requirement], check=True)
    (folder := tmp_path / "project").mkdir()
    with run_cluster(plant_shadowing_modules(folder), {}, command=[programs / "baton"]) as cluster:
        reply = cluster.client.chat.completions.create(
            model=SMOLLM,
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
        )
    assert "Paris" in reply.choices[0].message.content
    assert reply.baton["decode_worker"]
