"""Renders as the command does, and runs rendered commands as `ray up` does."""

import shlex
import subprocess
from pathlib import Path

import yaml

from cluster.config.file import parse_config
from cluster.render.document import merged
from cluster.render.kuberay import render_kuberay
from cluster.render.origin import Origin
from cluster.render.ray_up import render_ray_up

CHECKOUT = Path(__file__).parents[3]
ORIGIN = Origin(ray_version="2.61.0", package=str(CHECKOUT), weight_bytes=lambda config: None)
AWS = {"provider": "aws", "zone": "us-west-2a", "machine_image": "ami-0123456789abcdef0"}
GCP = {"provider": "gcp", "zone": "us-central1-a", "project": "example"}


def launcher(config, origin=ORIGIN):
    return yaml.safe_load(render_ray_up(parse_config(config), origin).text())


def kubernetes_objects(config):
    config = merged({"deploy": {"image": "baton:1"}}, config)
    return list(yaml.safe_load_all(render_kuberay(parse_config(config), ORIGIN).text()))


def warnings_for(deploy, **config):
    """Those of `ray up` if `deploy` names a cloud or hosts, and otherwise those of KubeRay."""
    render = render_ray_up if deploy.keys() & {"provider", "ssh_key"} else render_kuberay
    return render(parse_config(config | {"deploy": deploy}), ORIGIN).warnings


def run_on_node(command, home, **env):
    run = subprocess.run(
        ["bash", "-c", f"true && ({command})"],
        env={"HOME": str(home), "PATH": "/usr/bin:/bin"} | env,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    return run.stdout


def write_node_files(document, home):
    """Runs the head's commands that install nothing. Returns the folder that they fill."""
    for command in document["setup_commands"] + document["head_setup_commands"]:
        if command.startswith(("mkdir ", "cat > ", "chmod ")):
            run_on_node(command, home)
    return home / "baton-node"


def write_program(path, *words):
    """A script that runs these words, with its own arguments after them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
    path.chmod(0o755)
