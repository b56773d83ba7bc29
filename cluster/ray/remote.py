"""`baton serve --address`: deploys to a Ray cluster that is already running, and exits."""

import logging
import socket
import sys

import ray
import typer

from cluster.autoscaling.budget import check_gpu_budget
from cluster.config.changes import compare, describe_restarts
from cluster.config.model_files import describe_models, resolve_models
from cluster.config.pinning import pin
from cluster.config.schema import Config
from cluster.console import note, say
from cluster.ray.compat import check_ray
from cluster.ray.deploying import (
    UNBUILT,
    Pending,
    deploy,
    describe,
    running_application,
    serve_document,
    watch,
)
from protocol.errors import SetupError
from router.control.pools import ROUTERS
from router.control.serve_messages import last_line

_CONNECT_TIMEOUT_S = 5
_ROUTERS_TIMEOUT_S = 600


def serve(
    config: Config, address: str, wait_s: float, *, dry_run: bool = False, yes: bool = False
) -> None:
    """Waits for the routers, but only `wait_s` for workers, whose nodes may be slow to launch."""
    check_ray()
    check_gpu_budget(config)
    _check_address(address)
    say(f"Finding {describe_models(config)}")
    config = pin(config, resolve_models(config))
    _connect(address)

    def is_enough(pending: Pending, waited_s: float) -> bool:
        if ROUTERS not in pending and UNBUILT not in pending:
            return waited_s >= wait_s
        if waited_s > max(wait_s, _ROUTERS_TIMEOUT_S):
            raise SetupError(f"after {waited_s:.0f} s, still waiting for {describe(pending)}")
        return False

    _check_host(config.router.host)
    has_warnings = _show_changes(config)
    if dry_run:
        say("This was a dry run: nothing was deployed.")
        return
    if has_warnings and not yes:
        _ask()
    say("Deploying")
    deploy(config)
    pending = watch(config, is_enough)
    say(f"Baton is deployed, on port {config.router.port} of {config.router.host}.")
    if pending:
        say(f"Still pending: {describe(pending)}. Follow their progress with `baton status`.")


def _show_changes(config: Config) -> bool:
    """Prints what will change, and returns whether any change needs confirmation."""
    document = serve_document(config)
    if (running := running_application(document)) is None:
        names = ", ".join(config.by_model())
        say(f"Baton is not running on this cluster yet. It will serve {names}.")
        return False
    changes = compare(running, document["applications"][0])
    if changes.lines:
        say("\n  ".join(["Changes to the running deployment:", *changes.lines]))
    say(describe_restarts(changes))
    for warning in changes.warnings:
        note(f"Warning: {warning}")
    return bool(changes.warnings)


def _ask() -> None:
    if sys.stdin is None or not sys.stdin.isatty():
        note(
            "Deploying without confirmation, because standard input is not a terminal. "
            "To see the changes without deploying, use --dry-run."
        )
    elif not typer.confirm("Deploy anyway?", err=True):
        raise SetupError("nothing was deployed; to deploy without confirmation, pass --yes")


def _check_address(address: str) -> None:
    """Fails quickly where nothing listens. Ray would keep retrying for many minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise SetupError(f"--address is {address!r}, but must be auto or the head node's HOST:PORT")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        raise SetupError(f"no Ray cluster answers at {address}: {error}") from None


def _check_host(host: str) -> None:
    """Each node's HAProxy calls the routers on the others, at their nodes' own addresses."""
    addresses = {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
    if len(addresses) > 1 and host not in ("0.0.0.0", "::"):
        raise SetupError(
            f"the cluster has {len(addresses)} hosts, and they cannot reach a router that listens "
            f"only on {host}: pass --host 0.0.0.0"
        )


def _connect(address: str) -> None:
    try:
        ray.init(address, namespace="serve", logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:  # Ray raises many kinds, some of them not public
        cause = " ".join(str(error).split()) or last_line(repr(error))
        raise SetupError(f"cannot join the Ray cluster at {address}: {cause}") from None
