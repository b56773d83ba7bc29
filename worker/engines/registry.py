"""The engines that a pool can use, by the name that the configuration gives them.

`baton --help` imports this module, so it imports nothing heavy: an engine's definition is loaded
when it is first asked for.
"""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from worker.engines.definition import EngineDefinition
    from worker.settings import PoolSettings

AUTO = "auto"
# Where each engine's `EngineDefinition` subclass is. `auto` prefers the earlier ones.
ENGINES = {
    "trtllm": "worker.engines.trtllm.definition:TrtllmDefinition",
    "builtin": "worker.engines.builtin.definition:BuiltinDefinition",
    "sim": "worker.engines.sim.definition:SimDefinition",
}


def engine_choices() -> list[str]:
    """The values that the `engine` key and `--engine` accept."""
    return [AUTO, *sorted(ENGINES)]


def engine_definition(name: str) -> "EngineDefinition":
    """The definition of a registered engine. `resolve_engine` also accepts `auto`."""
    definition: EngineDefinition = resolve_name(ENGINES[name])(name)
    return definition


def all_engines() -> list["EngineDefinition"]:
    return [engine_definition(name) for name in ENGINES]


def engine_names(where: Callable[["EngineDefinition"], bool]) -> str:
    """The engines that meet a condition, for a message: "builtin or trtllm"."""
    return " or ".join(sorted(engine.name for engine in all_engines() if where(engine)))


def resolve_engine(name: str, has_gpu: bool) -> "EngineDefinition":
    """The named engine or, for `auto`, the first one that can run on this machine."""
    if name != AUTO:
        return engine_definition(name)
    return next(
        engine
        for engine in _auto_candidates()
        if (has_gpu or engine.gpu_use != "required") and engine.is_installed()
    )


def required_engine(name: str, pool: "PoolSettings") -> "EngineDefinition":
    """The engine that a pool's nodes must be able to run, when those nodes cannot be inspected.

    That is the named engine or, for `auto`, the last choice that supports the pool's options.
    """
    if name != AUTO:
        return engine_definition(name)
    return min(reversed(_auto_candidates()), key=lambda each: len(each.unsupported_options(pool)))


def _auto_candidates() -> list["EngineDefinition"]:
    return [engine for engine in all_engines() if engine.is_auto_candidate]
