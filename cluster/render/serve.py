"""The file for `serve deploy`, for a Ray cluster that the operator starts."""

import shlex

from cluster.config.schema import Config
from cluster.ray.serve_config import serve_config
from cluster.render.document import Rendered
from cluster.render.environment import key_variables, node_environment, on_every_interface
from cluster.render.origin import Origin


def render_serve(config: Config, _origin: Origin) -> Rendered:
    config = on_every_interface(config)
    heading = [
        "Made by `baton render serve`, for `serve deploy FILE`.",
        "Every node needs Baton, the files that are named below, and this before `ray start`:",
        f"  ulimit -n {config.deploy.open_files_limit}",
        *(f"  export {k}={shlex.quote(v)}" for k, v in node_environment(config).items()),
    ]
    if keys := key_variables(config):
        heading.append(f"It also needs the tenants' keys, in {', '.join(keys)}.")
    return Rendered(heading, [serve_config(config, host=config.router.host)])
