"""What a deployment would change in the one that is running. It does no I/O."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from cluster.config.file import parse_config
from cluster.config.schema import Config
from protocol.errors import SetupError
from router.control.pools import ROUTERS

# An application's entry in a Serve config.
Application = Mapping[str, Any]


@dataclass(frozen=True)
class Changes:
    # One for each key of the configuration file that differs.
    lines: list[str] = field(default_factory=list)
    replaces_replicas: bool = False
    # What an operator would not want to do by accident, as whole sentences.
    warnings: list[str] = field(default_factory=list)


def compare(running: Application, new: Application) -> Changes:
    after = _config_of(new)
    try:
        before = _config_of(running)
    except SetupError as error:
        warning = (
            f"The running deployment cannot be compared with this one ({error}), "
            "so this may replace its model or remove its authentication."
        )
        return Changes(replaces_replicas=True, warnings=[warning])
    return Changes(
        list(_differences(_document(before), _document(after))),
        # Serve goes by the arguments as they are written.
        replaces_replicas=running.get("args", {}) != new["args"],
        warnings=list(_warnings(before, after)),
    )


def _config_of(application: Application) -> Config:
    """Undoes `serve_config`, which keeps the numbers of replicas out of the arguments."""
    args = application.get("args", {})
    if "import_path" not in application or "config" in args:
        raise SetupError("Serve does not hold its configuration")
    document = msgspec.to_builtins(parse_config(args))
    sections = document["pools"] | {ROUTERS: document["router"]}
    for deployment in application.get("deployments", []):
        bounds = deployment.get("autoscaling_config") or {}
        section = sections.get(deployment["name"], {})
        section |= {key: bounds[key] for key in ("min_replicas", "max_replicas") if key in bounds}
        if deployment["name"] == ROUTERS:
            document["autoscaling"] = deployment.get("user_config")
    return parse_config(document)


def _document(config: Config) -> dict[str, Any]:
    document: dict[str, Any] = msgspec.to_builtins(config)
    document["tenants"] = {tenant["name"]: tenant for tenant in document["tenants"]}
    return document


def _differences(before: dict[str, Any], after: dict[str, Any], path: str = "") -> Iterator[str]:
    for key in before | after:
        old, new = before.get(key), after.get(key)
        name = path + _shown(key)[1:-1]
        if old == new:
            continue
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _differences(old, new, f"{name}.")
        elif isinstance(old, dict) or isinstance(new, dict):
            yield f"{name}: {'added' if old is None else 'removed'}"
        elif key == "api_key_env":
            # People put the key itself here by mistake.
            yield f"{name}: changed"
        else:
            yield f"{name}: {_shown(old)} -> {_shown(new)}"


def _shown(value: object) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)


def _warnings(before: Config, after: Config) -> Iterator[str]:
    if before.model != after.model:
        yield f"This replaces the model {_shown(before.model)} with {_shown(after.model)}."
    if before.tenants and not after.tenants:
        yield "This removes authentication: with no tenants, the API needs no key."
    elif before.tenants and before.api.metrics_need_admin and not after.api.metrics_need_admin:
        yield "This removes authentication from the metrics, which will need no key."
    if before.tls and not after.tls:
        yield "This removes TLS, by which routers and workers authenticate each other."
