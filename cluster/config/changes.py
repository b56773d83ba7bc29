"""What deploying a configuration would change in the running cluster. This does no I/O."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from cluster.config.file import parse_config
from cluster.config.hazards import Hazard, hazards, shown
from cluster.config.model_settings import MERGED_SECTIONS, ModelSettings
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
    # The running pools that the new configuration lacks.
    stops: list[str] = field(default_factory=list)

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
    deployments = part_digests(built).keys()
    stops = [name for name in running.part_digests if name not in deployments]
    try:
        before = _config_of(running.application)
    except SetupError as error:
        warning = (
            f"The running deployment cannot be compared with this one ({error}), "
            "so this may replace its model or remove its authentication."
        )
        return Changes([], restarts, [], [Hazard(warning, True)], is_rebuilt, stops=stops)
    restarts += [
        name for name in _with_new_adapters(running, before, after) if name not in restarts
    ]
    is_live = not restarts and running.part_digests.keys() == deployments
    uncertain = _sharing_gpus(built) if is_rebuilt and running.has_gpus else []
    may_restart = [n for n in uncertain if n in running.part_digests and n not in restarts]
    by_model = bool(before.models) != bool(after.models)
    lines = list(_differences(_document(before, by_model), _document(after, by_model)))
    found = list(hazards(before, after))
    return Changes(lines, restarts, may_restart, found, is_rebuilt, is_live, stops)


def describe_restarts(changes: Changes) -> str:
    if not (changes.lines or changes.is_rebuilt or changes.restarts):
        return "The running deployment already has this configuration."
    if not (changes.restarts or changes.may_restart or changes.stops):
        return "No router or worker will be restarted."
    sentences = []
    if changes.stops:
        sentences.append(f"This will stop {_listed(changes.stops)}.")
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


def _document(config: Config, by_model: bool) -> dict[str, Any]:
    """`by_model` moves each model's keys under `models`, so that a file with that section can be
    compared with one without."""
    document: dict[str, Any] = msgspec.to_builtins(config)
    if by_model:
        document["models"] = {
            name: _model_keys(msgspec.to_builtins(model), document)
            for name, model in config.by_model().items()
        }
        for key in set(ModelSettings.__struct_fields__).difference(MERGED_SECTIONS):
            del document[key]
    document["tenants"] = {tenant["name"]: tenant for tenant in document["tenants"]}
    return document


def _model_keys(model: dict[str, Any], top_level: dict[str, Any]) -> dict[str, Any]:
    keys = {key: model[key] for key in ModelSettings.__struct_fields__}
    for section in MERGED_SECTIONS:
        keys[section] = {k: v for k, v in model[section].items() if v != top_level[section][k]}
    return keys


def _differences(before: dict[str, Any], after: dict[str, Any], path: str = "") -> Iterator[str]:
    for key in before | after:
        old, new = before.get(key), after.get(key)
        name = path + shown(key)[1:-1]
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
            yield f"{name}: {shown(old)} -> {shown(new)}"
