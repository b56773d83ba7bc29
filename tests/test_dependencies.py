"""Every documented way to install has a solution on an ordinary Linux machine.

uv resolves from the package index alone. pip may find a local CPU build of torch, which lacks the
requirements of the published build and so hides conflicts with them.
"""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

pytestmark = pytest.mark.resolve
CHECKOUT = Path(__file__).parents[1]
EXTRAS = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"][
    "optional-dependencies"
]
# The versions of Python for which each constraints file is meant.
PYTHONS = {
    "constraints.txt": ["3.11", "3.12", "3.13", "3.14"],
    "constraints-oldest.txt": ["3.11", "3.12"],
    "constraints-vllm.txt": ["3.12"],
}
# The extra that a file is for, beside `dev`.
ENGINE_EXTRAS = {"constraints-vllm.txt": ["--extra", "vllm"]}


def resolve(python, *options):
    command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "pyproject.toml", *options]
    target = ["--python-version", python, "--python-platform", "x86_64-manylinux_2_39"]
    return subprocess.run([*command, *target], cwd=CHECKOUT, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("file", "python"),
    [
        (p.name, python)
        for p in sorted(CHECKOUT.glob("constraints*.txt"))
        for python in PYTHONS[p.name]
    ],
)
def test_the_pins_of_a_constraints_file_agree(file, python):
    run = resolve(python, "--constraint", file, "--extra", "dev", *ENGINE_EXTRAS.get(file, []))
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("extra", [None, *EXTRAS])
def test_an_install_without_pins_resolves(extra):
    run = resolve("3.12", *(["--extra", extra] if extra else []))
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("release", ["1.2.1", "1.3.0rc29"])
def test_each_supported_tensorrt_llm_resolves_with_a_protobuf_that_ray_can_use(tmp_path, release):
    (pins := tmp_path / "pins.txt").write_text(f"tensorrt-llm=={release}\n")
    # TensorRT's own packages come from NVIDIA's index.
    (dropped := tmp_path / "dropped.txt").write_text("tensorrt; python_version < '3'\n")
    run = resolve("3.12", "--constraint", pins, "--override", dropped, "--extra", "trtllm")
    assert run.returncode == 0, run.stderr
    assert "\nprotobuf==6." in run.stdout


def test_a_pin_that_only_the_published_torch_refuses_is_noticed(tmp_path):
    (pins := tmp_path / "pins.txt").write_text("torch==2.13.0\ntriton==3.6.0\n")
    run = resolve("3.12", "--constraint", pins)
    assert run.returncode != 0
    assert "triton" in run.stderr
