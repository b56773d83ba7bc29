"""The engines that a pool can use, by the name that the configuration gives them.

`baton --help` imports this module, so it imports nothing heavy: an engine's definition is loaded
when it is first asked for.
"""

from collections.abc import Callable
from pathlib import Path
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
    "vllm": "worker.engines.vllm.definition:VllmDefinition",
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


def resolve_engine(
    name: str, has_gpu: bool, folder: Path | None = None, pool: "PoolSettings | None" = None
) -> "EngineDefinition":
    """The named engine or, for `auto`, the first one on this machine that can serve the pool with
    the model in `folder`. If none can, it is the first one, whose checks then say why."""
    if name != AUTO:
        return engine_definition(name)
    usable = [
        engine
        for engine in _auto_candidates()
        if (has_gpu or engine.gpu_use != "required") and engine.is_installed()
    ]
    if folder is None or pool is None or len(usable) == 1:
        return usable[0]
    # A pool that asks for the CPU stays there.
    on_gpu = has_gpu and pool.gpus_per_worker != 0
    able = (
        engine
        for engine in usable
        if not engine.unsupported_options(pool) and engine.can_run(folder, on_gpu=on_gpu)
    )
    return next(able, usable[0])


def required_engine(name: str, pool: "PoolSettings") -> "EngineDefinition":
    """The engine that a pool's nodes must be able to run, when those nodes cannot be inspected.

    That is the named engine or, for `auto`, one that supports the pool's options, and if possible
    one that needs no other library.
    """
    if name != AUTO:
        return engine_definition(name)
    return min(
        _auto_candidates(),
        key=lambda each: (len(each.unsupported_options(pool)), each.dependency is not None),
    )


def _auto_candidates() -> list["EngineDefinition"]:
    return [engine for engine in all_engines() if engine.is_auto_candidate]
