"""Checks a LoRA adapter's tensors against the model, from its file's header. Free of torch."""

import math
import re
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import NamedTuple, Self

from safetensors import SafetensorError, safe_open

from protocol.errors import SetupError
from worker.engines.adapter_files import AdapterFiles, find_adapters
from worker.engines.builtin.architecture import Architecture
from worker.settings import EngineSpec

_FILE = "adapter_model.safetensors"
_TENSOR = re.compile(r"base_model\.model\.(model\.layers\.(\d+)\.(.+))\.lora_[AB]\.weight")
# Each of these makes an adapter more than the base model plus a low-rank product.
_UNSUPPORTED_KEYS = (
    "use_dora",
    "use_qalora",
    "modules_to_save",
    "layer_replication",
    "target_parameters",
    "alora_invocation_tokens",
    "arrow_config",
)
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq")


class LoraDelta(NamedTuple):
    """What an adapter adds to one module: `scale` times its B, times its A."""

    # In the file, less `.lora_A.weight`.
    stem: str
    layer: int
    linear: str
    # Which of the linear layer's fused modules it is, and that module's first row.
    part: int
    first_row: int
    scale: float


@dataclass(frozen=True)
class Adapter:
    files: AdapterFiles
    deltas: list[LoraDelta]

    @property
    def path(self) -> Path:
        return self.files.folder / _FILE

    @classmethod
    def read(cls, files: AdapterFiles, model: Architecture) -> Self:
        key, config, path = f"adapters.{files.name}", files.config, files.folder / _FILE
        if model.experts and config.get("target_parameters"):
            # This is how PEFT adapts experts that are stacked in one tensor.
            raise SetupError(f"{key} has target_parameters; {_adaptable(model)}")
        if fault := _config_fault(files):
            raise SetupError(f"{key} has {fault}; the builtin engine runs plain LoRA only")
        try:
            with safe_open(path, framework="numpy") as file:
                names = file.keys()
                shapes = {name: file.get_slice(name).get_shape() for name in names}
        except (OSError, SafetensorError) as error:
            raise SetupError(f"{key}: cannot read {path}: {error}") from None
        places = {
            module: (linear, part, sum(list(modules.values())[:part]), rows, columns)
            for linear, (modules, columns) in model.linears.items()
            for part, (module, rows) in enumerate(modules.items())
        }
        deltas = {}
        for name in shapes:
            if not (found := _TENSOR.fullmatch(name)) or found[3] not in places:
                raise SetupError(f"{key} has {name!r}; {_adaptable(model)}")
            module, layer, stem = found[1], int(found[2]), name.rsplit(".", 2)[0]
            linear, part, first_row, rows, columns = places[found[3]]
            a, b = (shapes.get(f"{stem}.lora_{half}.weight") or [0] for half in "AB")
            rank = a[0]
            if layer >= model.layers or (a, b) != ([rank, columns], [rows, rank]):
                raise SetupError(f"{key} is for another base model: its {module} does not fit")
            if not 0 < rank <= files.rank:
                raise SetupError(f"{key}: {module} has rank {rank}, unlike its adapter_config.json")
            scale = _alpha(files, module) / (math.sqrt(rank) if config.get("use_rslora") else rank)
            if not math.isfinite(scale):
                raise SetupError(f"{key}: lora_alpha or alpha_pattern is not finite")
            deltas[stem] = LoraDelta(stem, layer, linear, part, first_row, scale)
        if not deltas:
            raise SetupError(f"{key}: {path} has no tensors")
        return cls(files, list(deltas.values()))


@dataclass(frozen=True)
class AdapterSet:
    """A pool's adapters, and the room that any `slots` of them need."""

    # By id.
    adapters: dict[str, Adapter] = field(default_factory=dict)
    slots: int = 0
    # Rounded up, as cuBLAS's fast kernels need aligned rows.
    rank: int = 0
    # The (layer index, linear layer name) pairs that the slots can change.
    linears: frozenset[tuple[int, str]] = frozenset()

    @classmethod
    def read(cls, spec: EngineSpec, model: Architecture) -> "AdapterSet":
        pool, found = spec.pool, AdapterSet()
        if pool.enable_lora:
            linears = frozenset(product(range(model.layers), model.linears))
            found = cls({}, pool.max_loaded_adapters, _aligned(pool.max_adapter_rank), linears)
        for files in find_adapters(spec):
            found = found.plus(Adapter.read(files, model), pool.max_loaded_adapters)
        return found

    def plus(self, adapter: Adapter, most_slots: int) -> "AdapterSet":
        adapters = self.adapters | {adapter.files.id: adapter}
        return AdapterSet(
            adapters,
            max(self.slots, min(len(adapters), most_slots)),
            max(self.rank, _aligned(adapter.files.rank)),
            self.linears.union((each.layer, each.linear) for each in adapter.deltas),
        )

    def has_the_room_of(self, other: "AdapterSet") -> bool:
        return (self.slots, self.rank, self.linears) == (other.slots, other.rank, other.linears)

    def parameter_count(self, model: Architecture) -> int:
        shapes = [model.linears[linear] for _, linear in self.linears]
        sizes = [len(modules) * (sum(modules.values()) + columns) for modules, columns in shapes]
        return self.slots * self.rank * sum(sizes)


def _aligned(rank: int) -> int:
    return -(-rank // 8) * 8


def _adaptable(model: Architecture) -> str:
    if model.experts:
        return "the builtin engine can adapt attention, but not experts or their router"
    return "only the layers' projections can be adapted"


def _config_fault(files: AdapterFiles) -> str | None:
    config = files.config
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        return f"the peft_type {kind!r}"
    if str(init := config.get("init_lora_weights")).startswith(_INITS_THAT_CHANGE_THE_BASE):
        return f"init_lora_weights {init!r}, which changes the base model"
    return next((key for key in _UNSUPPORTED_KEYS if config.get(key)), None)


def _alpha(files: AdapterFiles, module: str) -> float:
    """A key of `alpha_pattern` is a pattern for the end of a module's name."""
    try:
        for pattern, alpha in (files.config.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module):
                return float(alpha)
        return float(files.config.get("lora_alpha", 8))
    except (re.error, AttributeError, TypeError, ValueError):
        raise SetupError(f"adapters.{files.name}: lora_alpha or alpha_pattern is invalid") from None
