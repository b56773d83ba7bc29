"""Reads Serve's status messages, and drops the ones that are out of date."""

from collections.abc import Iterable, Mapping
from typing import Any

from cluster.ray import compat
from router.control.serve_messages import BUILD, is_about_scheduling, last_line


def current_messages(app_name: str) -> dict[str, str]:
    """Each deployment's current message. Raises ConnectionError if Serve does not answer."""
    try:
        messages = compat.deployment_messages(app_name)
        current = {name: current_message(app_name, name, text) for name, text in messages.items()}
        return current | {BUILD: build_failure(app_name)}
    except Exception as error:  # the controller is restarting
        raise ConnectionError(f"could not read Serve's status: {error!r}") from None


def build_failure(app_name: str) -> str:
    """Why `cluster.app:build` refused the latest configuration, or an empty string."""
    status, message = compat.application_status(app_name)
    # An application also fails when its replicas do, but that message has no traceback.
    return last_line(message) if status == "DEPLOY_FAILED" and "Traceback" in message else ""


def current_message(app_name: str, deployment: str, message: str) -> str:
    """Serve's message about a deployment, or nothing if it wrongly says that replicas lack a node.

    Serve says so of any replica whose process takes 30 s to import its code, as on a busy
    machine, and does not take it back when the replica goes on to load its model.
    """
    if not is_about_scheduling(message):
        return message
    return message if lacks_node(app_name, deployment, compat.pending_actors()) else ""


def lacks_node(app_name: str, deployment: str, pending_actors: Iterable[Mapping[str, Any]]) -> bool:
    """Whether one of the deployment's replicas has no process yet."""
    return any(
        compat.is_replica_without_process(actor, app_name, deployment) for actor in pending_actors
    )
