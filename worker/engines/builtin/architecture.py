"""A model's shape, from its config.json. Free of torch, so that a launcher can check it early."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import msgspec

from protocol.errors import SetupError
from protocol.model import EXPERT_COUNT_KEYS, read_model_json
from worker.engines.builtin.families import FAMILIES
from worker.engines.builtin.families.family import (
    Biases,
    ExpertLayout,
    Family,
    Multipliers,
    Positive,
    Size,
    Windows,
)
from worker.engines.builtin.quantization import Quantization, read_quantization
from worker.engines.builtin.refusals import unsupported

# The parameters that each kind of RoPE cannot do without.
_ROPE_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
}
# A wider head's attention tiles overflow a GPU's shared memory.
_MAX_HEAD_DIM = 256

_T = TypeVar("_T")


class Rope(msgspec.Struct, frozen=True):
    """Rotary position embedding, in config.json's terms."""

    rope_type: str
    rope_theta: Annotated[float, msgspec.Meta(gt=1)]
    original_max_position_embeddings: Size
    partial_rotary_factor: float = 1
    factor: Positive = 1
    # llama3
    low_freq_factor: Positive = 1
    high_freq_factor: Positive = 4
    # yarn
    attention_factor: Positive | None = None
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    mscale: float = 0
    mscale_all_dim: float = 0
    truncate: bool = True


@dataclass(frozen=True)
class Architecture:
    """A decoder with RMSNorm, RoPE, grouped-query attention and SiLU-gated MLPs."""

    model_type: str
    vocab_size: int
    hidden_size: int
    # Of the MLP, or of one expert.
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: Windows
    rope: Rope
    norm_eps: float
    biases: Biases
    multipliers: Multipliers
    experts: ExpertLayout | None
    qk_norm: bool
    tied_embeddings: bool
    fp8: Quantization
    gpu_dtype: str

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Raises SetupError for a model that the engine would not run correctly."""
        raw = read_model_json(folder / "config.json")
        config = _convert(raw, _family(raw), "config.json")
        experts = config.experts()
        if experts is None and any(raw.get(key) for key in EXPERT_COUNT_KEYS):
            raise unsupported(f"a {raw['model_type']} model with experts", "dense ones")
        if config.hidden_act not in ("silu", "swish"):
            raise unsupported(f"the activation {config.hidden_act!r}", "silu")
        heads = config.num_attention_heads
        kv_heads = config.num_key_value_heads or heads
        if heads % kv_heads:
            raise SetupError(
                f"the model's num_attention_heads ({heads}) is not a multiple of its "
                f"num_key_value_heads ({kv_heads})"
            )
        head_dim = config.head_dim or config.hidden_size // heads
        if head_dim % 2 or not 0 < head_dim <= _MAX_HEAD_DIM:
            raise unsupported(f"a head_dim of {head_dim}", f"even sizes up to {_MAX_HEAD_DIM}")
        return cls(
            model_type=raw["model_type"],
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            intermediate_size=(experts or config).intermediate_size,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            windows=config.windows(),
            rope=_rope(config),
            norm_eps=config.rms_norm_eps,
            biases=config.biases(),
            multipliers=config.multipliers(),
            experts=experts,
            qk_norm=config.qk_norm,
            tied_embeddings=config.tie_word_embeddings,
            fp8=read_quantization(folder, raw),
            gpu_dtype=config.gpu_dtype,
        )

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def can_share_prefixes(self) -> bool:
        """Under a sliding window, the members of a group would see different parts of a prefix."""
        return not any(self.windows)

    @property
    def query_size(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_size(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def qkv_size(self) -> int:
        return self.query_size + 2 * self.kv_size

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_size

    @property
    def linears(self) -> dict[str, tuple[dict[str, int], int]]:
        """For each linear layer of a decoder layer: its fused modules' output sizes, and its input
        size. Experts and their router are not among them."""
        hidden, intermediate = self.hidden_size, self.intermediate_size
        qkv = {"q": self.query_size, "k": self.kv_size, "v": self.kv_size}
        attention = {
            "qkv": ({f"self_attn.{name}_proj": rows for name, rows in qkv.items()}, hidden),
            "output": ({"self_attn.o_proj": hidden}, self.query_size),
        }
        mlp = {
            "gate_up": ({"mlp.gate_proj": intermediate, "mlp.up_proj": intermediate}, hidden),
            "down": ({"mlp.down_proj": hidden}, intermediate),
        }
        return attention if self.experts else attention | mlp

    @property
    def expert_fraction(self) -> float:
        """The share of a layer's experts that one token uses, or 0 for a dense model."""
        return self.experts.per_token / self.experts.count if self.experts else 0

    @property
    def expert_parameters_per_layer(self) -> int:
        """Of all the experts, without their router."""
        count = self.experts.count if self.experts else 0
        return count * 3 * self.intermediate_size * self.hidden_size

    @property
    def linear_parameter_count(self) -> int:
        shapes = self.linears.values()
        return self.layers * sum(sum(rows.values()) * columns for rows, columns in shapes)

    @property
    def stored_fp8_parameter_count(self) -> int:
        """Of the linear layers and experts, those that the checkpoint says it stores in FP8."""
        total = 0
        for layer in (f"model.layers.{index}" for index in range(self.layers)):
            for rows, columns in self.linears.values():
                # Modules that are fused are all loaded in FP8 if one of them is stored so.
                if any(self.fp8.covers(f"{layer}.{module}") for module in rows):
                    total += sum(rows.values()) * columns
            if (experts := self.experts) and self.fp8.covers(f"{layer}.{experts.fused.experts}"):
                # A stack stays in FP8 only if all of it is stored so. One expert stands for all.
                for modules, thirds in ((experts.gate_up, 2), ([experts.down], 1)):
                    if all(self.fp8.covers(f"{layer}.{each.format(expert=0)}") for each in modules):
                        total += thirds * self.expert_parameters_per_layer // 3
        return total

    @property
    def parameter_count(self) -> int:
        hidden, intermediate = self.hidden_size, self.intermediate_size
        norms = 2 * hidden + self.qk_norm * 2 * self.head_dim
        biases = (
            self.biases.qkv * self.qkv_size
            + self.biases.output * hidden
            + (self.biases.mlp and not self.experts) * (2 * intermediate + hidden)
        )
        embeddings = (1 if self.tied_embeddings else 2) * self.vocab_size * hidden
        router = self.experts.count * hidden if self.experts else 0
        per_layer = norms + biases + router + self.expert_parameters_per_layer
        return self.linear_parameter_count + self.layers * per_layer + embeddings + hidden


def _family(raw: dict[str, Any]) -> type[Family]:
    model_type = raw.get("model_type")
    if not isinstance(model_type, str):
        raise SetupError("the model's config.json names no model_type")
    if (family := FAMILIES.get(model_type)) is None:
        raise unsupported(f"the model type {model_type!r}", ", ".join(FAMILIES))
    classes = raw.get("architectures")
    if classes and classes != [family.model_class]:
        raise unsupported(f"the architecture {classes!r}", family.model_class)
    return family


def _rope(config: Family) -> Rope:
    # transformers 4 writes rope_theta beside rope_scaling; 5 writes it inside rope_parameters.
    section = config.rope_scaling or config.rope_parameters or {}
    if any(isinstance(value, dict) for value in section.values()):
        raise unsupported("RoPE that differs between layers", "one set of rope_parameters")
    given = {key: value for key, value in section.items() if value is not None}
    defaults = {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.rope_theta,
        "partial_rotary_factor": config.partial_rotary_factor or 1,
        "original_max_position_embeddings": config.max_position_embeddings,
    }
    if config.original_max_position_embeddings:
        given["original_max_position_embeddings"] = config.original_max_position_embeddings
    rope = _convert(defaults | given, Rope, "RoPE configuration")
    if rope.rope_type not in _ROPE_NEEDS:
        raise unsupported(f"the RoPE type {rope.rope_type!r}", ", ".join(_ROPE_NEEDS))
    for key in _ROPE_NEEDS[rope.rope_type]:
        if key not in given:
            raise SetupError(f"the model's {rope.rope_type} RoPE configuration lacks {key}")
    if rope.partial_rotary_factor != 1:
        raise unsupported("a partial_rotary_factor", "RoPE over whole heads")
    return rope


def _convert(values: dict[str, Any], into: type[_T], source: str) -> _T:
    try:
        return msgspec.convert(values, into)
    except msgspec.ValidationError as error:
        raise SetupError(f"the model's {source} is invalid: {error}") from None
