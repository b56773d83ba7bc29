"""A model's shape, from its config.json. Free of torch, so that a launcher can check it early."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import msgspec

from protocol.errors import SetupError
from protocol.model import read_model_json
from worker.engines.builtin.quantization import Quantization, read_quantization

# Each family's model_type, and the one class of it that we implement.
MODEL_CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
# What transformers assumes for a key that is absent, where the families differ.
_FAMILY_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131_072, "num_key_value_heads": 8},
    "qwen2": {"max_position_embeddings": 32_768, "num_key_value_heads": 32},
    "qwen3": {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "head_dim": 128},
}
_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
# The parameters that each kind of RoPE cannot do without.
_ROPE_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
}
# A wider head's attention tiles overflow a GPU's shared memory.
_MAX_HEAD_DIM = 256

_Size = Annotated[int, msgspec.Meta(gt=0)]
_Positive = Annotated[float, msgspec.Meta(gt=0)]
_T = TypeVar("_T")


class Rope(msgspec.Struct, frozen=True):
    """Rotary position embedding, in config.json's terms."""

    rope_type: str
    rope_theta: Annotated[float, msgspec.Meta(gt=1)]
    original_max_position_embeddings: _Size
    partial_rotary_factor: float = 1
    factor: _Positive = 1
    # llama3
    low_freq_factor: _Positive = 1
    high_freq_factor: _Positive = 4
    # yarn
    attention_factor: _Positive | None = None
    beta_fast: _Positive = 32
    beta_slow: _Positive = 1
    mscale: float = 0
    mscale_all_dim: float = 0
    truncate: bool = True


class _Config(msgspec.Struct, frozen=True):
    model_type: str
    vocab_size: _Size
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: _Size
    num_attention_heads: _Size
    max_position_embeddings: _Size
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    hidden_act: str = "silu"
    rms_norm_eps: _Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: _Size | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    rope_theta: float = 10_000
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: _Size | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None


@dataclass(frozen=True)
class Architecture:
    """A dense decoder with RMSNorm, RoPE, grouped-query attention and a SiLU-gated MLP."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    # For each layer, how many positions a token sees, its own included; None is all of them.
    windows: tuple[int | None, ...]
    rope: Rope
    norm_eps: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_embeddings: bool
    fp8: Quantization

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Raises SetupError for a model that the engine would not run correctly."""
        raw = read_model_json(folder / "config.json")
        family = _family(raw)
        config = _convert(_FAMILY_DEFAULTS[family] | raw, _Config, "config.json")
        if config.hidden_act not in ("silu", "swish"):
            raise _unsupported(f"the activation {config.hidden_act!r}", "silu")
        heads = config.num_attention_heads
        kv_heads = config.num_key_value_heads or heads
        if heads % kv_heads:
            raise SetupError(
                f"the model's num_attention_heads ({heads}) is not a multiple of its "
                f"num_key_value_heads ({kv_heads})"
            )
        head_dim = config.head_dim or config.hidden_size // heads
        if head_dim % 2 or not 0 < head_dim <= _MAX_HEAD_DIM:
            raise _unsupported(f"a head_dim of {head_dim}", f"even sizes up to {_MAX_HEAD_DIM}")
        attention_bias = config.attention_bias and family in ("llama", "qwen3")
        return cls(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            windows=_windows(config),
            rope=_rope(config),
            norm_eps=config.rms_norm_eps,
            qkv_bias=attention_bias or family == "qwen2",
            output_bias=attention_bias,
            mlp_bias=config.mlp_bias and family == "llama",
            qk_norm=family == "qwen3",
            tied_embeddings=config.tie_word_embeddings,
            fp8=read_quantization(folder, raw),
        )

    @property
    def layers(self) -> int:
        return len(self.windows)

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
        size."""
        hidden, intermediate = self.hidden_size, self.intermediate_size
        qkv = {"q": self.query_size, "k": self.kv_size, "v": self.kv_size}
        return {
            "qkv": ({f"self_attn.{name}_proj": rows for name, rows in qkv.items()}, hidden),
            "output": ({"self_attn.o_proj": hidden}, self.query_size),
            "gate_up": ({"mlp.gate_proj": intermediate, "mlp.up_proj": intermediate}, hidden),
            "down": ({"mlp.down_proj": hidden}, intermediate),
        }

    @property
    def linear_parameter_count(self) -> int:
        shapes = self.linears.values()
        return self.layers * sum(sum(rows.values()) * columns for rows, columns in shapes)

    @property
    def parameter_count(self) -> int:
        hidden, intermediate = self.hidden_size, self.intermediate_size
        norms = 2 * hidden + self.qk_norm * 2 * self.head_dim
        biases = (
            self.qkv_bias * self.qkv_size
            + self.output_bias * hidden
            + self.mlp_bias * (2 * intermediate + hidden)
        )
        embeddings = (1 if self.tied_embeddings else 2) * self.vocab_size * hidden
        return self.linear_parameter_count + self.layers * (norms + biases) + embeddings + hidden


def _family(raw: dict[str, Any]) -> str:
    if any(raw.get(key) for key in _EXPERT_KEYS):
        raise _unsupported("a mixture-of-experts model", "dense models")
    family = raw.get("model_type")
    if not isinstance(family, str):
        raise SetupError("the model's config.json names no model_type")
    if family not in MODEL_CLASSES:
        raise _unsupported(f"the model type {family!r}", ", ".join(MODEL_CLASSES))
    classes = raw.get("architectures")
    if classes and classes != [MODEL_CLASSES[family]]:
        raise _unsupported(f"the architecture {classes!r}", ", ".join(MODEL_CLASSES.values()))
    return family


def _windows(config: _Config) -> tuple[int | None, ...]:
    layers = config.num_hidden_layers
    if config.model_type == "llama":
        return (None,) * layers
    window = config.sliding_window
    is_qwen = config.model_type != "mistral"
    if is_qwen and not config.use_sliding_window:
        window = None
    if config.layer_types is None:
        first_sliding = config.max_window_layers if is_qwen else 0
        return tuple(window if layer >= first_sliding else None for layer in range(layers))
    by_type = {"full_attention": None, "sliding_attention": window}
    if unknown := set(config.layer_types) - set(by_type):
        raise _unsupported(f"the layer type {min(unknown)!r}", ", ".join(by_type))
    if len(config.layer_types) != layers:
        raise SetupError(f"the model has {layers} layers but {len(config.layer_types)} layer_types")
    return tuple(by_type[layer_type] for layer_type in config.layer_types)


def _rope(config: _Config) -> Rope:
    # transformers 4 writes rope_theta beside rope_scaling; 5 writes it inside rope_parameters.
    section = config.rope_scaling or config.rope_parameters or {}
    if any(isinstance(value, dict) for value in section.values()):
        raise _unsupported("RoPE that differs between layers", "one set of rope_parameters")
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
        raise _unsupported(f"the RoPE type {rope.rope_type!r}", ", ".join(_ROPE_NEEDS))
    for key in _ROPE_NEEDS[rope.rope_type]:
        if key not in given:
            raise SetupError(f"the model's {rope.rope_type} RoPE configuration lacks {key}")
    if rope.partial_rotary_factor != 1:
        raise _unsupported("a partial_rotary_factor", "RoPE over whole heads")
    return rope


def _convert(values: dict[str, Any], into: type[_T], source: str) -> _T:
    try:
        return msgspec.convert(values, into)
    except msgspec.ValidationError as error:
        raise SetupError(f"the model's {source} is invalid: {error}") from None


def _unsupported(what: str, supported: str) -> SetupError:
    return SetupError(f"the builtin engine cannot run {what}; it supports {supported}")
