import subprocess

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.cluster.render.examples import DEPLOY, EXAMPLES, render_example


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_is_current(name):
    remedy = "run python -m tests.cluster.render.examples"
    assert (DEPLOY / name).read_text() == render_example(name), remedy


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name.startswith("ray-up")])
def test_ray_and_the_shell_accept_each_launcher_file(name):
    document = prepare_config(yaml.safe_load((DEPLOY / name).read_text()))
    validate_config(document)
    commands = [each for key in document if key.endswith("_commands") for each in document[key]]
    # Ray's default commands would install its nightly build.
    assert not [command for command in commands if "ray-wheels" in command]
    for command in commands:
        subprocess.run(["bash", "-n", "-c", f"({command})"], check=True)
