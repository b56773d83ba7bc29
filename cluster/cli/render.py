"""`baton render`."""

from enum import StrEnum
from typing import Annotated

import typer

from cluster.cli.options import ConfigOption
from cluster.console import note


class Target(StrEnum):
    RAY_UP = "ray-up"
    KUBERAY = "kuberay"
    SERVE = "serve"


def render(
    target: Annotated[
        Target,
        typer.Argument(
            help=(
                "The tool that will read the YAML: ray-up for Ray's cluster launcher (AWS, GCP "
                "or your own hosts), kuberay for Kubernetes, or serve for `serve deploy` on an "
                "existing Ray cluster."
            )
        ),
    ],
    config_file: ConfigOption = None,
) -> None:
    """Print the YAML that deploys Baton with ray up, KubeRay or serve deploy.

    The YAML goes to standard output; notes and warnings go to standard error.
    """
    from cluster.config.file import read_config
    from cluster.render.kuberay import render_kuberay
    from cluster.render.origin import Origin
    from cluster.render.ray_up import render_ray_up
    from cluster.render.serve import render_serve

    renderers = {
        Target.RAY_UP: render_ray_up,
        Target.KUBERAY: render_kuberay,
        Target.SERVE: render_serve,
    }
    config = read_config(config_file)
    rendered = renderers[target](config, Origin.here())
    print(rendered.text(), end="")
    for message in rendered.notes:
        note(f"Note: {message}")
    if not config.tenants:
        note(
            f"Note: whoever can reach port {config.router.port} of a node can use the model: "
            "add `tenants` to ask for API keys"
        )
    for message in rendered.warnings:
        note(f"Warning: {message}")
