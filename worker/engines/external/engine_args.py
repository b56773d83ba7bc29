"""Checks a pool's `engine_args`, and merges them over the arguments that Baton sets."""

from collections.abc import Iterable, Mapping
from typing import Any

from protocol.errors import SetupError
from worker.settings import EngineSpec


def step_budget_tokens(spec: EngineSpec) -> int:
    """Without chunked prefill, the longest prompt has to fit in one step."""
    step_tokens = spec.batching.step_tokens
    return step_tokens if spec.pool.chunked_prefill else max(step_tokens, spec.max_context_tokens)


def check_engine_args(
    engine_args: Mapping[str, Any], reserved: Mapping[str, str], sections: Iterable[str]
) -> None:
    """Raises SetupError for an argument that a pool may not set.

    `reserved` maps each such argument, as "key" or "section.key", to the reason or the remedy.
    `sections` are the arguments that must be mappings, which include all that `reserved` names,
    each after the section that it is in.
    """
    for section in sections:
        if not isinstance(_section(engine_args, section), dict):
            raise SetupError(f"engine_args.{section} must be a mapping")
    for path, reason in reserved.items():
        section, _, key = path.rpartition(".")
        if key in _section(engine_args, section):
            raise SetupError(f"engine_args.{path} is not allowed: {reason}")


def value_at(engine_args: Mapping[str, Any], path: str) -> Any:
    """The value of "key" or "section.key", or None if it is not set."""
    section, _, key = path.rpartition(".")
    return _section(engine_args, section).get(key)


def _section(engine_args: Mapping[str, Any], path: str) -> Any:
    section: Any = engine_args
    for key in filter(None, path.split(".")):
        section = section.get(key, {})
    return section


def merge(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    """`theirs` wins, key by key at every depth."""
    merged = dict(ours)
    for key, value in theirs.items():
        both_sections = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if both_sections else value
    return merged
