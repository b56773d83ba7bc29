"""The rendered files in deploy/. To write them again: python -m tests.cluster.render.examples"""

import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from cluster.config.file import read_config
from cluster.render.kuberay import render_kuberay
from cluster.render.ray_up import render_ray_up
from tests.cluster.render.launching import CHECKOUT, ORIGIN

DEPLOY = CHECKOUT / "deploy"
EXAMPLES = {
    "ray-up/aws.yaml": (render_ray_up, "aws.yaml"),
    "ray-up/gcp.yaml": (render_ray_up, "gcp.yaml"),
    "ray-up/hosts.yaml": (render_ray_up, "hosts.yaml"),
    "kuberay/rayservice.yaml": (render_kuberay, "kubernetes.yaml"),
    "kuberay/one-pod.yaml": (render_kuberay, "kubernetes-one-pod.yaml"),
}


def render_example(name):
    """In a home that has the files which the examples name."""
    render, source = EXAMPLES[name]
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, HOME=folder):
        home = Path(folder)
        for each in (".ssh", "baton"):
            (home / each).mkdir()
        for each in ("pyproject.toml", "constraints.txt"):
            shutil.copy(CHECKOUT / each, home / "baton")
        for each in (".ssh/id_ed25519", "baton_serve-0.1.0-py3-none-any.whl", "baton-secrets.env"):
            (home / each).touch(0o600)
        (home / "baton-secrets.env").write_text("OPS_KEY=key\nHF_TOKEN=token\n")
        text = render(read_config(DEPLOY / "examples" / source), ORIGIN).text()
    return f"# From deploy/examples/{source}.\n{text}"


if __name__ == "__main__":
    for example in EXAMPLES:
        (DEPLOY / example).write_text(render_example(example))
