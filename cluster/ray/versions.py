"""Gives each Serve deployment a version of its own, so that a change restarts only what it affects.

Serve restarts a deployment's replicas when its code version changes. It computes one such version
for the whole application, from the application's `args`, and has no option to set another. So
`cluster.app` puts each deployment's own version in that deployment's environment, and a hook in
Serve's controller uses it in place of Serve's. A controller without the hook restarts every
deployment when `args` change, which is slower but still correct.
"""

from collections.abc import Mapping
from typing import Any

from cluster.config.parts import digest
from cluster.ray import compat

_REQUESTED = "BATON_REQUESTED_VERSION"
# Only the hook sets this variable, so a client can tell from it that the hook is in use.
_APPLIED = "BATON_DEPLOYMENT_VERSION"


def version_environment(part_digest: str, resolved: object) -> dict[str, str]:
    """The environment variable that asks for a deployment's own version.

    `resolved` is what the deployment depends on that the configuration leaves open, such as the
    model's commit.
    """
    return {_REQUESTED: f"{part_digest}-{digest(resolved)}"}


def use_own_versions() -> None:
    """Installs the hook. Call this in Serve's controller."""
    make_info = compat.MAKE_DEPLOYMENT_INFO.get()

    def make_info_with_own_version(*arguments: Any, **keywords: Any) -> Any:
        info = make_info(*arguments, **keywords)
        environment = _environment(compat.actor_options_of(info))
        if _REQUESTED in environment:
            environment[_APPLIED] = environment.pop(_REQUESTED)
            compat.set_code_version(info, environment[_APPLIED])
        return info

    compat.MAKE_DEPLOYMENT_INFO.replace(make_info_with_own_version)


def running_part_digests(application_details: Mapping[str, Any]) -> dict[str, str | None]:
    """The digest of each running deployment's part, or None if it has Serve's shared version."""
    digests = {}
    for name, deployment in application_details.get("deployments", {}).items():
        options = deployment["deployment_config"].get("ray_actor_options") or {}
        digests[name] = _environment(options).get(_APPLIED, "").partition("-")[0] or None
    return digests


def _environment(actor_options: Mapping[str, Any]) -> dict[str, str]:
    return (actor_options.get("runtime_env") or {}).get("env_vars") or {}
