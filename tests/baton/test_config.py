"""The ways to give a configuration to the Python API, none of which starts a cluster here."""

import pickle
import re
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import pytest

import baton
from baton._launcher import requested_config
from tests.support.cluster import BATON, plant_shadowing_modules

CHECKOUT = Path(__file__).parents[2]
EXAMPLES = re.findall(r"(?s)```python\n(.*?)```", (CHECKOUT / "docs/python-api.md").read_text())


def output_of(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_package_and_the_command_give_the_projects_version():
    version = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["version"]
    assert baton.__version__ == version
    assert output_of(*BATON, "--version") == f"baton {version}\n"


def test_neither_ray_nor_torch_is_imported():
    code = "import sys, baton; baton.Config(); print({'ray', 'torch'} & set(sys.modules))"
    assert output_of(sys.executable, "-c", code) == "set()\n"


def test_the_manuals_config_example_runs():
    exec(EXAMPLES[1], {})


def test_a_config_is_the_same_from_values_from_a_file_and_from_its_own_parts(tmp_path):
    (file := tmp_path / "baton.yaml").write_text(f"model: {tmp_path}\nrouter: {{split: always}}")
    config = baton.Config(tmp_path, router={"split": "always"})
    assert config.to_dict() == {"model": str(tmp_path), "router": {"split": "always"}}
    assert config == baton.Config.from_file(file) == pickle.loads(pickle.dumps(config))
    assert config == baton.Config(model=config.model, router=config.router, pools=config.pools)
    assert config != baton.Config(tmp_path)
    with pytest.raises(AttributeError):
        config.model = "another"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"enigne": "sim"}, "did you mean 'engine'"),
        ({"router": {"port": -1}}, "router.port"),
        ({"router": object()}, "cannot hold a"),
    ],
)
def test_a_bad_config_names_its_fault(settings, cause):
    with pytest.raises(baton.SetupError, match=cause):
        baton.Config(**settings)


def test_keywords_are_merged_over_the_file(tmp_path):
    (file := tmp_path / "a.yaml").write_text("{model: a, revision: v1, router: {split: never}}")
    overrides = {"model": "b", "router": {"policy": "round_robin"}}
    config = requested_config({"file": file, "overrides": overrides, "port": None})
    assert (config.model, config.revision) == ("b", None)
    assert (config.router.split, config.router.policy) == ("never", "round_robin")


def test_the_port_is_a_free_one_unless_it_is_given():
    def port_of(argument, **router):
        request = {"settings": {"router": router}, "overrides": {}, "port": argument}
        return requested_config(request).router.port

    assert 8000 not in (port_of(None), port_of(0, port=8000))
    assert (port_of(None, port=8000), port_of(1234, port=8000)) == (8000, 1234)


def test_a_failed_start_raises_its_cause_and_leaves_no_process(word_model):
    before = psutil.Process().children()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(baton.SetupError, match=f"port {port} on 127.0.0.1 is taken"):
            baton.serve(baton.Config(word_model, engine="sim"), port=port)
    assert psutil.Process().children() == before


def test_a_start_that_takes_too_long_is_stopped(tmp_path):
    before = psutil.Process().children()
    with pytest.raises(baton.SetupError, match="not ready within timeout_s"):
        baton.serve(tmp_path, timeout_s=0)
    assert psutil.Process().children() == before


def test_a_file_is_read_beside_modules_that_have_our_names(tmp_path):
    (plant_shadowing_modules(tmp_path) / "baton.yaml").write_text("enigne: sim")
    code = "import baton\ntry: baton.serve('baton.yaml')\nexcept baton.SetupError as e: print(e)"
    said = output_of(sys.executable, "-c", code, cwd=tmp_path)
    assert said.startswith("baton.yaml: unknown key 'enigne'")
