"""Submits Baton's Serve config to the connected Ray cluster, and waits for it to be running."""

import logging
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import ray
from ray import serve
from ray.serve.schema import ServeDeploySchema

from cluster.config.changes import Running
from cluster.config.schema import Config
from cluster.console import note, say
from cluster.ray import compat
from cluster.ray.registry import RayRegistry
from cluster.ray.serve_config import APP_NAME, serve_config
from cluster.ray.serve_status import build_failure, current_message
from cluster.ray.versions import part_digests_in, running_versions
from protocol.errors import SetupError
from router.control.pools import ROUTERS
from router.control.serve_messages import is_start_failure, last_line, problem_in

_POLL_S = 0.25
_PROGRESS_INTERVAL_S = 15

# The state of each deployment that does not yet match its configuration, by name.
Pending = dict[str, str]
# The only key of `Pending` while Serve is still building the application.
UNBUILT = "Serve"


def serve_document(config: Config) -> dict[str, Any]:
    try:
        host = socket.getaddrinfo(config.router.host, None, type=socket.SOCK_STREAM)[0][4][0]
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot listen on {config.router.host}: {error}") from None
    return serve_config(config, host=str(host))


def running_application(document: dict[str, Any]) -> Running | None:
    """The application that `document` would replace, if there is one.

    This starts nothing, and raises SetupError if Serve could not take `document`.
    """
    if not compat.is_serve_running():
        return None
    applications = _applications(document)
    kept_s = compat.keep_alive_timeout_s()
    if kept_s != document["http_options"]["keep_alive_timeout_s"]:
        note(
            f"Warning: router.keep_alive_timeout_s will stay at {kept_s} s, "
            "because Serve reads it only when Serve itself starts."
        )
    if APP_NAME not in applications:
        return None
    details, registry = applications[APP_NAME], RayRegistry(APP_NAME)
    versions = running_versions(details, registry)
    live = msgspec.json.decode(registry.notice("adapters") or b"{}")
    return Running(
        details.get("deployed_app_config") or {},
        part_digests_in(versions),
        {name: each for name, each in versions.items() if each and each in live},
        has_failed_build=bool(build_failure(APP_NAME)),
        has_gpus=bool(ray.cluster_resources().get("GPU")),
    )


def deploy(config: Config) -> None:
    submit(serve_document(config))


def submit(document: dict[str, Any]) -> None:
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno > logging.WARNING)
    serve.start(http_options=document["http_options"])
    # Serve would delete the applications of earlier configs that this one does not list.
    others = [
        application["deployed_app_config"]
        for name, application in _applications(document).items()
        if name != APP_NAME and application.get("deployed_app_config")
    ]
    document = document | {"applications": [*document["applications"], *others]}
    compat.deploy_applications(ServeDeploySchema.model_validate(document))


def _applications(document: dict[str, Any]) -> dict[str, Any]:
    """Serve's applications, by name. Raises SetupError if `document` cannot run beside them."""
    details = compat.serve_details()
    _check_listener(details["http_options"], document["http_options"])
    applications: dict[str, Any] = details["applications"]
    for name, application in applications.items():
        if name != APP_NAME and application.get("route_prefix") == "/":
            raise SetupError(
                f"the Serve application {name!r} has the route prefix /, which Baton needs: "
                "delete that application or give it another route_prefix"
            )
    return applications


def watch(
    config: Config, is_enough: Callable[[Pending, float], bool] = lambda pending, waited_s: False
) -> Pending:
    """Waits until every deployment is running or `is_enough` is true, and returns what is pending.

    There is no deadline. A model whose workers fail to start is reported and no longer waited for.
    If the routers or all the models fail, this raises SetupError at once.
    """
    started_s = time.monotonic()
    next_report_s = _PROGRESS_INTERVAL_S
    failed: dict[str, str] = {}
    while pending := _pending(config, failed):
        waited_s = time.monotonic() - started_s
        if is_enough(pending, waited_s):
            break
        if waited_s > next_report_s:
            say(f"  After {next_report_s} s, still waiting for {describe(pending)}")
            next_report_s += _PROGRESS_INTERVAL_S
        time.sleep(_POLL_S)
    return pending


def describe(pending: Pending) -> str:
    return ", ".join(f"{name} ({state})" for name, state in pending.items())


def failed_models(config: Config) -> dict[str, str]:
    """The models that have a pool whose workers cannot start, each with the cause."""
    return _failed_models(config, serve.status().applications[APP_NAME].deployments)


def _failed_models(config: Config, deployments: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: cause
        for name, model in config.by_model().items()
        for pool in reversed(model.pools)
        if pool in deployments and (cause := _failure(pool, deployments[pool].message))
    }


def _failure(deployment: str, message: str) -> str:
    # Serve would try again many times, to fail in the same way.
    has_failed = is_start_failure(message)
    return f"{deployment} failed to start: {last_line(message)}" if has_failed else ""


def _pending(config: Config, failed: dict[str, str]) -> Pending:
    """`failed` holds the models that have been reported as failed, and gains any others."""
    application = serve.status().applications[APP_NAME]
    if application.status == "RUNNING":
        return {}
    models = config.by_model()
    for name, cause in _failed_models(config, application.deployments).items():
        if name not in failed:
            failed[name] = cause
            if len(failed) == len(models):
                raise SetupError(cause)
            note(f"Warning: the model {name} cannot serve, but the others will. {cause}")
    given_up = {pool for name in failed for pool in models[name].pools}
    pending, is_draining = {}, False
    for name, deployment in application.deployments.items():
        if name in given_up:
            continue
        if cause := _failure(name, deployment.message):
            raise SetupError(cause)
        # An old router stays until its last stream ends, which may take hours.
        if name == ROUTERS and set(deployment.replica_states) == {"RUNNING", "STOPPING"}:
            is_draining = True
        elif deployment.status not in ("HEALTHY", "UPSCALING", "DOWNSCALING"):
            states = [f"{n} {state.lower()}" for state, n in deployment.replica_states.items()]
            problem = problem_in(current_message(APP_NAME, name, deployment.message))
            pending[name] = problem or ", ".join(states) or "starting"
    if failed:
        return pending
    if application.status == "DEPLOY_FAILED":
        raise SetupError(last_line(application.message))
    return pending if pending or is_draining else {UNBUILT: "applying the configuration"}


def _check_listener(running: dict[str, Any], wanted: dict[str, Any]) -> None:
    if any(running.get(key, wanted[key]) != wanted[key] for key in ("host", "port")):
        raise SetupError(
            f"Serve already listens on {running.get('host')}, port {running.get('port')}, and "
            "cannot change its address while it runs: pass that address as --host and --port, "
            "or run `serve shutdown` first"
        )
