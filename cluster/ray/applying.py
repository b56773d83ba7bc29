"""Applies a configuration to a Ray cluster where Baton is already running."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cluster.config.changes import Changes, Running, compare, describe_restarts
from cluster.config.live import live_notices
from cluster.config.schema import Config
from cluster.console import cause_of, note, say
from cluster.ray.deploying import submit
from cluster.ray.registry import RayRegistry
from cluster.ray.serve_config import APP_NAME
from cluster.ray.serve_status import build_failure
from protocol.errors import SetupError
from protocol.live import notice_digest, read_applied
from protocol.registry import Notice

_LIVE_NOTICES: tuple[Notice, ...] = ("adapters", "settings")
_POLL_S = 0.1
# Each node may have to download an adapter, or a new model's tokeniser.
_TIMEOUT_S = 600


def show_changes(running: Running, document: dict[str, Any]) -> Changes:
    changes = compare(running, document["applications"][0])
    if changes.lines:
        say("\n  ".join(["Changes to the running deployment:", *changes.lines]))
    say(describe_restarts(changes))
    return changes


def apply_first(document: dict[str, Any]) -> None:
    """For a cluster where Baton is not running. It may have refused an earlier file."""
    submit(document)
    RayRegistry(APP_NAME).pin("refusal", b"")


def apply_changes(
    config: Config,
    document: dict[str, Any],
    running: Running,
    changes: Changes,
    is_superseded: Callable[[], bool],
) -> None:
    """Returns once the live settings are in force. Serve may still be replacing replicas.

    If the cluster refuses the configuration, this restores the running one and raises SetupError.
    `is_superseded` says whether a newer configuration is waiting.
    """
    registry = RayRegistry(APP_NAME)
    before = {each: registry.notice(each) for each in _LIVE_NOTICES}
    stamp = registry.notice("built")
    # This comes first because it cancels any earlier build, which would pin its own settings.
    submit(document)
    if stamp is None:
        # Serve's controller lacks Baton's hook, and will restart every replica.
        return

    def has_waited_enough() -> bool:
        if cause := build_failure(APP_NAME):
            raise SetupError(cause)
        return registry.notice("built") != stamp or (changes.is_live and is_superseded())

    try:
        if changes.is_live:
            # Serve takes some seconds to build the application, and a revoked key should not wait.
            for notice, text in live_notices(config, running.live_pool_versions).items():
                if text != before[notice]:
                    registry.pin(notice, text)
                    _wait_for_replicas(registry, notice)
            registry.pin("refusal", b"")
            if changes.lines:
                say("The changes are in force.")
        if changes.is_rebuilt:
            _wait_until(has_waited_enough, "Serve to build the application")
            for notice in before:
                _wait_for_replicas(registry, notice)
    except SetupError as error:
        report_refusal(error)
        if running.application:
            submit(document | {"applications": [running.application]})
        for notice, earlier in before.items():
            registry.pin(notice, earlier or b"")
        raise
    registry.pin("refusal", b"")


def report_refusal(error: Exception) -> None:
    """Lets the status page say why a configuration was refused."""
    with suppress(ConnectionError):
        RayRegistry(APP_NAME).pin("refusal", cause_of(error).encode(errors="replace"))


@contextmanager
def surviving_refusal() -> Iterator[None]:
    """For `--reload`, which goes on watching the file."""
    try:
        yield
    except Exception as error:  # Ray raises many kinds, some of them not public
        report_refusal(error)
        note(f"The file was not applied: {cause_of(error)}")
        note("The running configuration stays in force.")


def _wait_for_replicas(registry: RayRegistry, notice: Notice) -> None:
    digest = notice_digest(registry.notice(notice))

    def have_all_applied() -> bool:
        entries = [each for each in read_applied(registry) if each.notice == notice]
        for each in entries:
            if each.digest == digest and each.refusal:
                raise SetupError(f"{each.replica} refused the change: {each.refusal}")
        return all(each.digest == digest for each in entries)

    _wait_until(have_all_applied, f"the replicas to take their new {notice}")


def _wait_until(is_done: Callable[[], bool], awaited: str) -> None:
    deadline_s = time.monotonic() + _TIMEOUT_S
    while not is_done():
        if time.monotonic() > deadline_s:
            raise SetupError(f"after {_TIMEOUT_S} s, still waiting for {awaited}")
        time.sleep(_POLL_S)
