"""What deploying a configuration would change in the running cluster. This does no I/O."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from cluster.config.file import parse_config
from cluster.config.parts import BOUNDS, part_digests, shares_spare_gpus
from cluster.config.schema import Config
from protocol.errors import SetupError
from router.control.pools import ROUTERS

# An application's entry in a Serve config.
Application = Mapping[str, Any]


@dataclass(frozen=True)
class Running:
    # Empty if the application was not deployed from a Serve config.
    application: Application
    # For each deployment, the digest of the part of the configuration that it was built from.
    # None means that the deployment has no version of its own, and so restarts with any change.
    part_digests: Mapping[str, str | None]
    # The deployment version of each pool whose workers can take new adapters as they run.
    live_pool_versions: Mapping[str, str] = field(default_factory=dict)
    # If so, the replicas are not running `application`, but whatever came before it.
    has_failed_build: bool = False
    has_gpus: bool = True


class Hazard(NamedTuple):
    """What an operator would not want to do by accident."""

    # A whole sentence.
    text: str
    removes_protection: bool = False


@dataclass(frozen=True)
class Changes:
    # One for each key of the configuration file that differs.
    lines: list[str] = field(default_factory=list)
    # The names of the running deployments whose replicas will be replaced.
    restarts: list[str] = field(default_factory=list)
    # Other deployments, which restart only if the GPU shares that Baton chooses come out different.
    may_restart: list[str] = field(default_factory=list)
    hazards: list[Hazard] = field(default_factory=list)
    # Whether Serve will build the application again.
    is_rebuilt: bool = False
    # Whether the running replicas are all that the new configuration needs.
    is_live: bool = False

    @property
    def warnings(self) -> list[str]:
        return [each.text for each in self.hazards]


def compare(running: Running, new: Application) -> Changes:
    after = _config_of(new)
    # Serve builds the application again only if one of these differs.
    is_rebuilt = running.has_failed_build or any(
        running.application.get(key) != new[key]
        for key in ("import_path", "args", "autoscaling_policy")
    )
    # As `cluster.app:build` will see it, which is without the replica bounds.
    built = parse_config(new["args"])
    restarts = _restarts(running, built, is_rebuilt)
    try:
        before = _config_of(running.application)
    except SetupError as error:
        warning = (
            f"The running deployment cannot be compared with this one ({error}), "
            "so this may replace its model or remove its authentication."
        )
        return Changes([], restarts, [], [Hazard(warning, True)], is_rebuilt)
    restarts += [
        name for name in _with_new_adapters(running, before, after) if name not in restarts
    ]
    is_live = not restarts and running.part_digests.keys() == part_digests(built).keys()
    uncertain = _sharing_gpus(built) if is_rebuilt and running.has_gpus else []
    may_restart = [n for n in uncertain if n in running.part_digests and n not in restarts]
    lines = list(_differences(_document(before), _document(after)))
    return Changes(lines, restarts, may_restart, list(hazards(before, after)), is_rebuilt, is_live)


def describe_restarts(changes: Changes) -> str:
    if not (changes.lines or changes.is_rebuilt or changes.restarts):
        return "The running deployment already has this configuration."
    if not changes.restarts and not changes.may_restart:
        return "No router or worker will be restarted."
    sentences = []
    if changes.restarts:
        sentences.append(f"This will restart {_listed(changes.restarts)}.")
    if changes.may_restart:
        sentences.append(
            f"If the GPU share of a pool that sets no gpus_per_worker changes, "
            f"{_listed(changes.may_restart)} may restart."
        )
    return " ".join([*sentences, "Nothing else will be restarted."])


def _listed(deployments: list[str]) -> str:
    *others, last = ("the routers" if name == ROUTERS else f"pool {name}" for name in deployments)
    return f"{', '.join(others)} and {last}" if others else last


def _restarts(running: Running, built: Config, is_rebuilt: bool) -> list[str]:
    digests = {name: d for name, d in part_digests(built).items() if name in running.part_digests}
    if running.application.get("runtime_env"):
        # Every replica has that environment, and Baton's own Serve config sets none.
        return list(digests)
    return [
        name
        for name, digest in digests.items()
        if digest != running.part_digests[name] and (running.part_digests[name] or is_rebuilt)
    ]


def _with_new_adapters(running: Running, before: Config, after: Config) -> list[str]:
    """The pools whose adapters change, and whose workers take adapters only as they start."""
    old_pools = before.deployed_pools()
    return [
        name
        for name, pool in after.deployed_pools().items()
        if old_pools.get(name, pool).adapters != pool.adapters
        and name not in running.live_pool_versions
    ]


def _sharing_gpus(config: Config) -> list[str]:
    sharing = [name for name, pool in config.all_pools().items() if shares_spare_gpus(config, pool)]
    # Routers know each pool's share, for the scaling policy.
    return [ROUTERS, *sharing] if sharing else []


def _config_of(application: Application) -> Config:
    """Undoes `serve_config`, which keeps the numbers of replicas out of the arguments."""
    args = application.get("args", {})
    if "import_path" not in application or "config" in args:
        raise SetupError("its Serve config does not contain Baton's configuration")
    config = parse_config(args)
    document = msgspec.to_builtins(config)
    sections = {ROUTERS: document["router"]}
    for name, model in config.by_model().items():
        pools = document["models"].get(name, {}).get("pools") or document["pools"]
        sections |= zip(model.pools, pools.values(), strict=True)
    for deployment in application.get("deployments", []):
        bounds = deployment.get("autoscaling_config") or {}
        section = sections.get(deployment["name"], {})
        section |= {key: bounds[key] for key in BOUNDS if key in bounds}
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
        elif key in ("api_key_env", "api_key_sha256", "chat_template", "trusted_keys"):
            # People put the key itself in the first two by mistake, and the others are too long.
            yield f"{name}: changed"
        else:
            yield f"{name}: {_shown(old)} -> {_shown(new)}"


def _shown(value: object) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)


def hazards(before: Config, after: Config) -> Iterator[Hazard]:
    new_models = after.by_model()
    for name, old in before.by_model().items():
        new = new_models.get(name)
        if not before.models and not after.models:
            new = after
        if new is None:
            yield Hazard(f"This removes the model {_shown(name)}.")
        elif new.model != old.model:
            yield Hazard(f"This replaces the model {_shown(old.model)} with {_shown(new.model)}.")
        if new is not None and old.trusted_keys and not new.trusted_keys:
            text = f"This removes the check of signatures from the model {_shown(name)}."
            yield Hazard(text, removes_protection=True)
    for text in _lost_protection(before, after):
        yield Hazard(text, removes_protection=True)


def _lost_protection(before: Config, after: Config) -> Iterator[str]:
    if before.tenants and not after.tenants:
        yield "This removes authentication: with no tenants, the API needs no key."
    elif before.tenants and before.api.metrics_need_admin and not after.api.metrics_need_admin:
        yield "This removes authentication from the metrics, which will need no key."
    if before.router.https and not after.router.https:
        yield "This removes HTTPS: the API's port will take plain HTTP."
    if before.tls and not after.tls:
        yield "This removes TLS, by which routers and workers authenticate each other."
