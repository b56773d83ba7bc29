"""Finds where a simulation differs from the cluster that the configuration describes."""

import re
from collections.abc import Sequence

from cluster.config.pool_checks import check_pool_settings
from cluster.config.schema import Config
from cluster.render.kv_path import tcp_cause
from cluster.tools.plan.layout import Layout
from protocol.errors import SetupError
from worker.engines.sim.profile import Profile
from worker.engines.sim.settings import SimSettings

# What others have published for KV over TCP.
TCP_GB_PER_S = 0.5
# The shipped profiles name a shape, which this model has.
_MODEL_OF_SHAPE = {"Llama-3.1-8B": "meta-llama/Llama-3.1-8B-Instruct"}
# The parts of a model's name that tell its releases apart, which all have one shape.
_RELEASE_WORDS = re.compile(r"\b(meta|instruct|chat|it|base|hf|(nv)?fp\d+|bf16|dynamic)\b")


def profiled_model(layout: Layout) -> str:
    """The model to name in a recommendation, if the user has named none."""
    profiles = _profiles([layout])
    return _MODEL_OF_SHAPE.get(name := profiles[0].model, name) if profiles else layout.config.model


def wrong_timing(layouts: Sequence[Layout], names_model: bool) -> list[str]:
    """The reasons why the step times are not those of the model, and so support no advice."""
    config = layouts[0].config
    profiled = list(dict.fromkeys(profile.model for profile in _profiles(layouts)))
    remedy = "Estimate its step times with --gpu NAME, or measure them with `baton profile`."
    if not names_model:
        if all(_is_same_model(each, profiled[0]) for each in profiled):
            return []
        return [f"The profiles are of different models: {', '.join(profiled)}."]
    names = (config.model, config.main_name)
    reasons = [
        f"The configuration's model is {config.model}, but the profile is of {other}, so these "
        f"figures do not apply to it. {remedy} If the two have the same shape, set `model` in a "
        "copy of the profile."
        for other in profiled
        if not any(_is_same_model(name, other) for name in names)
    ]
    timings = [spec.engine.timing for layout in layouts for spec in layout.pools()]
    if config.engine != "sim" and SimSettings() in timings:
        reasons.append(
            f"There is no profile of {config.model}, so these figures are from placeholder step "
            f"times. {remedy}"
        )
    return reasons


def worker_warnings(layouts: Sequence[Layout]) -> list[str]:
    """Where a profile may not be that of the configured workers."""
    warnings = []
    for layout in layouts:
        config = layout.config
        for spec in layout.pools():
            if (profile := spec.engine.profile) is None:
                continue
            pool = spec.engine.pool
            gpus = max(pool.parallel_gpus, pool.gpus_per_worker or 0)
            # A sim worker takes its number of GPUs from its profile.
            is_implied = gpus == 1 and (pool.engine or config.engine) == "sim"
            if gpus != max(1, profile.gpus_per_worker) and not is_implied:
                warnings.append(
                    f"pools.{spec.pool_name} has {gpus:g} GPU{'s' * (gpus > 1)} for each worker, "
                    f"but its profile is of a worker with {profile.gpus_per_worker:g}, which is "
                    "what was simulated."
                )
            if _has_only_served_name(config, profile):
                warnings.append(
                    f"The profile names its model {profile.model}, which matches `served_name` "
                    f"but not `model`. These figures hold only if it was measured on "
                    f"{config.model}. If it was, set `model` in the profile to that."
                )
    return list(dict.fromkeys(warnings))


def refusal_warnings(config: Config) -> list[str]:
    """The simulation takes any pool, whatever its engine can do."""
    try:
        check_pool_settings(config)
    except SetupError as error:
        return [f"`baton serve` would refuse the recommended configuration. {error}."]
    return []


def link_warnings(layouts: Sequence[Layout]) -> list[str]:
    for layout in layouts:
        hands_off = layout.workers("prefill") or layout.changes_roles
        if (
            hands_off
            and layout.link_gb_per_s > TCP_GB_PER_S
            and (cause := tcp_cause(layout.config))
        ):
            return [
                f"This plan assumes that KV moves at {layout.link_gb_per_s:g} GB/s, but the "
                f"deployment that `baton render` makes would send it over TCP, because {cause}. "
                f"To plan for TCP, pass --link {TCP_GB_PER_S}."
            ]
    return []


def _profiles(layouts: Sequence[Layout]) -> list[Profile]:
    return [p for layout in layouts for spec in layout.pools() if (p := spec.engine.profile)]


def _has_only_served_name(config: Config, profile: Profile) -> bool:
    """A served name usually stays the same when the model behind it is replaced."""
    is_served = _is_same_model(config.main_name, profile.model)
    return is_served and not _is_same_model(config.model, profile.model)


def _is_same_model(name: str, profiled: str) -> bool:
    """Whether `name` has every word of `profiled`, as a fine-tune's or a folder's name may."""
    shape = _words(profiled.rstrip("/").rpartition("/")[2])
    return name == profiled or (bool(shape) and shape <= _words(name))


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+(?:\.\d+)?[bm]?", _RELEASE_WORDS.sub("", name.lower())))
