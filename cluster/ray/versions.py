"""Gives each Serve deployment a version of its own, so that a change restarts only what it affects.

Serve restarts a deployment's replicas when its code version changes. It computes one such version
for the whole application, from the application's `args`, and has no option to set another. So
`cluster.app` puts each deployment's own version in that deployment's environment, and a hook in
Serve's controller uses it in place of Serve's. A controller without the hook restarts every
deployment when `args` change, which is slower but still correct.

The hook also pins the application's live settings in the registry, where running replicas find
them. They therefore change however the Serve config arrived, as from KubeRay.
"""

import secrets
from collections.abc import Mapping
from functools import wraps
from typing import Any

import msgspec

from cluster.config.parts import digest
from cluster.ray import compat
from cluster.ray.registry import RayRegistry
from protocol.live import VERSION_VARIABLE
from protocol.registry import Notice, Registry

# The hook takes these two out of the environment. Only the hook sets `VERSION_VARIABLE`, so a
# client can tell from that one that the hook is in use.
_REQUESTED = "BATON_REQUESTED_VERSION"
_NOTICES = "BATON_LIVE_NOTICES"


def deployment_version(part_digest: str, resolved: object) -> str:
    """`resolved` is what the deployment depends on that the configuration leaves open, such as the
    model's commit."""
    return f"{part_digest}-{digest(resolved)}"


def version_environment(version: str) -> dict[str, str]:
    """The environment variable that asks the hook for a deployment's own version."""
    return {_REQUESTED: version}


def notices_environment(
    notices: Mapping[Notice, bytes], versions: Mapping[str, str]
) -> dict[str, str]:
    """The environment variable that asks the hook to pin these. Give it to one deployment."""
    pinned = {**notices, "versions": msgspec.json.encode(versions)}
    return {_NOTICES: msgspec.json.encode(pinned).decode()}


def use_own_versions() -> None:
    """Installs the hook. Call this in Serve's controller."""
    make_info = compat.MAKE_DEPLOYMENT_INFO.get()

    @wraps(make_info)
    def make_info_with_own_version(*arguments: Any, **keywords: Any) -> Any:
        info = make_info(*arguments, **keywords)
        environment = _environment(compat.actor_options_of(info))
        if _REQUESTED in environment:
            environment[VERSION_VARIABLE] = environment.pop(_REQUESTED)
            compat.set_code_version(info, environment[VERSION_VARIABLE])
        if _NOTICES in environment:
            registry = RayRegistry(keywords["app_name"])
            notices = msgspec.json.decode(environment.pop(_NOTICES), type=dict[Notice, bytes])
            for notice, text in notices.items():
                registry.pin(notice, text)
            registry.pin("built", secrets.token_bytes(8))
        return info

    compat.MAKE_DEPLOYMENT_INFO.replace(make_info_with_own_version)


def running_versions(
    application_details: Mapping[str, Any], registry: Registry
) -> dict[str, str | None]:
    """Each running deployment's own version, or None if it has Serve's shared one."""
    if not (deployments := application_details.get("deployments")):
        # Serve lists no deployment during a build or after a failed one, though they all run on.
        return msgspec.json.decode(registry.notice("versions") or b"{}", type=dict[str, str | None])
    versions = {}
    for name, deployment in deployments.items():
        options = deployment["deployment_config"].get("ray_actor_options") or {}
        versions[name] = _environment(options).get(VERSION_VARIABLE)
    return versions


def part_digests_in(versions: Mapping[str, str | None]) -> dict[str, str | None]:
    return {name: version and version.partition("-")[0] for name, version in versions.items()}


def _environment(actor_options: Mapping[str, Any]) -> dict[str, str]:
    return (actor_options.get("runtime_env") or {}).get("env_vars") or {}
