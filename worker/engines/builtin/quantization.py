"""What a checkpoint says of its own precision. Free of torch."""

import re
from collections.abc import Sequence
from fnmatch import translate
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec

from protocol.errors import SetupError
from protocol.model import read_model_json
from worker.engines.builtin.families.family import Size
from worker.engines.builtin.refusals import unsupported

_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")
# What each tool calls the list of the modules that it left unquantised.
_IGNORE_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")


class ModuleList(NamedTuple):
    """An entry is a regular expression after "re:". Any other is whole parts of a module's dotted
    name, and may have wildcards."""

    # Apart from the patterns, since a list may name each of many thousands of experts.
    names: frozenset[str] = frozenset()
    patterns: tuple[re.Pattern[str], ...] = ()

    @classmethod
    def of(cls, entries: Sequence[str]) -> Self:
        expressions = []
        for entry in entries:
            if entry.startswith("re:"):
                expressions.append(entry.removeprefix("re:"))
            elif "*" in entry or "?" in entry:
                expressions += map(translate, (entry, f"{entry}.*", f"*.{entry}", f"*.{entry}.*"))
        return cls(frozenset(entries), tuple(map(re.compile, expressions)))

    def matches(self, module: str) -> bool:
        parts = module.split(".")
        spans = (".".join(parts[a:b]) for a, b in combinations(range(len(parts) + 1), 2))
        return not self.names.isdisjoint(spans) or any(each.match(module) for each in self.patterns)


class Quantization(NamedTuple):
    """Whether the checkpoint was quantised to FP8 for its linear layers, and for its KV cache."""

    linears: bool = False
    kv: bool = False
    # The rows and columns of a weight that share a scale, if it is scaled in blocks.
    block: tuple[int, int] | None = None
    ignored: ModuleList = ModuleList()

    def covers(self, module: str) -> bool:
        """Whether the checkpoint says that it stores this linear module in FP8."""
        return self.linears and not self.ignored.matches(module)


def read_quantization(folder: Path, config: dict[str, Any]) -> Quantization:
    """Raises SetupError unless weights are E4M3, with a scale for each tensor, channel or block."""
    # NVIDIA's Model Optimizer writes a file of its own; other tools extend config.json.
    exported = read_model_json(folder / "hf_quant_config.json", required=False).get("quantization")
    stated = exported or config.get("quantization_config") or config.get("quantization")
    if not stated:
        return Quantization()
    if not isinstance(stated, dict):
        raise _unsupported(repr(stated))
    method = stated.get("quant_method")
    kv_scheme = stated.get("kv_cache_quant_algo") or stated.get("kv_cache_scheme")
    if not (kv := _is_fp8(kv_scheme)) and kv_scheme:
        raise _unsupported(f"KV as {kv_scheme!r}")
    if stated.get("transform_config"):
        raise _unsupported("transforms")
    if exported or method == "modelopt":
        if (algorithm := stated.get("quant_algo")) not in (None, *_MODELOPT_ALGORITHMS):
            raise _unsupported(repr(algorithm))
        return Quantization(algorithm is not None, kv, None, _ignored(stated))
    if method == "compressed-tensors":
        groups = stated.get("config_groups") or {}
        if not isinstance(groups, dict) or not all(map(_is_fp8_group, groups.values())):
            raise _unsupported("this compressed-tensors scheme")
        blocks = (group["weights"].get("block_structure") for group in groups.values())
        block = _block(next(filter(None, blocks), None))
        return Quantization(bool(groups), kv, block, _ignored(stated))
    if method != "fp8":
        raise _unsupported(repr(method or stated))
    if (number_format := stated.get("fmt", "e4m3")) != "e4m3":
        raise _unsupported(f"the FP8 format {number_format!r}")
    return Quantization(True, kv, _block(stated.get("weight_block_size")), _ignored(stated))


def _ignored(stated: dict[str, Any]) -> ModuleList:
    entries: list[str] = []
    try:
        for key in _IGNORE_KEYS:
            entries += msgspec.convert(stated.get(key) or [], list[str])
        return ModuleList.of(entries)
    except (msgspec.ValidationError, re.error) as error:
        raise SetupError(f"the checkpoint's list of unquantised modules is bad: {error}") from None


def _block(sides: Any) -> tuple[int, int] | None:
    try:
        return msgspec.convert(sides, tuple[Size, Size]) if sides else None
    except msgspec.ValidationError:
        raise _unsupported(f"blocks of {sides!r}") from None


def _is_fp8(scheme: Any) -> bool:
    if not isinstance(scheme, dict):
        return bool(scheme == "FP8")
    return (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)


def _is_fp8_group(group: Any) -> bool:
    return (
        isinstance(group, dict)
        and isinstance(weights := group.get("weights"), dict)
        and _is_fp8(weights)
        and weights.get("strategy") in ("tensor", "channel", "block", None)
        and _is_fp8(group.get("input_activations"))
    )


def _unsupported(scheme: str) -> SetupError:
    return unsupported(
        f"a checkpoint quantised with {scheme}",
        "FP8 weights and activations with a scale for each tensor, channel or block, "
        "and `quantization: fp8`",
    )
