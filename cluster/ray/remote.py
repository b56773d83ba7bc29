"""`baton serve --address`: deploys to a Ray cluster that is already running."""

import logging
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import ray

from cluster.autoscaling.budget import check_gpu_budget
from cluster.config.changes import Changes, Running
from cluster.config.consent import confirm
from cluster.config.model_files import describe_models, resolve_models
from cluster.config.pinning import pin
from cluster.config.reloading import POLL_S, Reloader
from cluster.config.schema import Config
from cluster.console import cause_of, note, say
from cluster.ray.applying import (
    apply_changes,
    apply_first,
    report_refusal,
    show_changes,
    surviving_refusal,
)
from cluster.ray.compat import check_ray
from cluster.ray.deploying import (
    UNBUILT,
    Pending,
    describe,
    running_application,
    serve_document,
    watch,
)
from protocol.errors import SetupError
from router.control.pools import ROUTERS
from router.control.serve_messages import last_line
from router.tenants.keys import key_digests

_CONNECT_TIMEOUT_S = 5
_ROUTERS_TIMEOUT_S = 600


def serve(
    read_config: Callable[[], Config],
    address: str,
    wait_s: float,
    *,
    dry_run: bool = False,
    yes: bool = False,
    reloader: Reloader | None = None,
) -> None:
    """Waits for the routers, but only `wait_s` for workers, whose nodes may be slow to launch."""
    check_ray()
    try:
        config = read_config()
        _check_address(address)
        say(f"Finding {describe_models(config)}")
        config = _prepare(config, reloader)
    except SetupError as error:
        if not dry_run:
            # The file's fault is the error to report, even if the cluster cannot be told of it.
            with suppress(SetupError):
                _check_address(address)
                _connect(address)
                report_refusal(error)
        raise
    _connect(address)
    if dry_run:
        _preview(config)
        say("This was a dry run: nothing was deployed.")
        return
    _deploy(config, yes=yes)
    _wait(config, wait_s, reloader)
    if reloader:
        say(f"Watching {reloader.path}. Ctrl-C stops that, and leaves Baton running.")
        with suppress(KeyboardInterrupt):
            _keep_reloading(reloader, wait_s, yes)


def _keep_reloading(reloader: Reloader, wait_s: float, yes: bool) -> NoReturn:
    while True:
        time.sleep(POLL_S)
        if reloader.is_saved():
            config = None
            with surviving_refusal():
                _deploy(prepared := _prepare(reloader.read(), reloader), yes=yes, reloader=reloader)
                config = prepared
            try:
                if config:
                    _wait(config, wait_s, reloader)
            except Exception as error:  # Serve's controller may be restarting
                note(f"Warning: {cause_of(error)}")


def _prepare(config: Config, reloader: Reloader | None) -> Config:
    check_gpu_budget(config)
    key_digests(config.tenants, None)
    pinned = pin(config, resolve_models(config))
    if reloader:
        reloader.keep_commits(config, pinned)
    return pinned


def _preview(config: Config) -> tuple[dict[str, Any], tuple[Running, Changes] | None]:
    """Prints what will change. Returns the Serve config, and what it replaces if anything."""
    _check_host(config.router.host)
    document = serve_document(config)
    if (running := running_application(document)) is None:
        names = ", ".join(config.by_model())
        say(f"Baton is not running on this cluster yet. It will serve {names}.")
        return document, None
    changes = show_changes(running, document)
    for warning in changes.warnings:
        note(f"Warning: {warning}")
    return document, (running, changes)


def _deploy(config: Config, *, yes: bool, reloader: Reloader | None = None) -> None:
    """It is given the `reloader` if that is what asked for the deployment."""
    try:
        document, replaced = _preview(config)
    except SetupError as error:
        report_refusal(error)
        raise
    if replaced and not yes:
        confirm(replaced[1].hazards, is_reload=reloader is not None)
    say("Deploying")
    if replaced is None:
        apply_first(document)
    else:
        apply_changes(config, document, *replaced, lambda: bool(reloader and reloader.is_saved()))


def _wait(config: Config, wait_s: float, reloader: Reloader | None) -> None:
    def is_enough(pending: Pending, waited_s: float) -> bool:
        if ROUTERS not in pending and UNBUILT not in pending and waited_s >= wait_s:
            return True
        if waited_s > max(wait_s, _ROUTERS_TIMEOUT_S):
            raise SetupError(f"after {waited_s:.0f} s, still waiting for {describe(pending)}")
        return reloader is not None and reloader.is_saved()

    pending = watch(config, is_enough)
    say(f"Baton is deployed, on port {config.router.port} of {config.router.host}.")
    if pending:
        say(f"Still pending: {describe(pending)}. Follow their progress with `baton status`.")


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
