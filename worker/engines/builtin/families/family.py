"""What a model family says about itself."""

from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, NamedTuple

import msgspec

from protocol.errors import SetupError
from worker.engines.builtin.refusals import unsupported

Size = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
# For each layer, how many positions a token sees, its own included. None is all of them.
Windows = tuple[int | None, ...]


class Biases(NamedTuple):
    """Which of a layer's projections have a bias."""

    qkv: bool = False
    output: bool = False
    mlp: bool = False


class Multipliers(NamedTuple):
    """Constant factors of the forward pass."""

    embedding: float = 1
    # Of what attention and the MLP each add to the residual stream.
    residual: float = 1
    # Of the attention scores. None stands for the usual 1 / sqrt(head_dim).
    attention: float | None = None
    logits: float = 1


class FusedModules(NamedTuple):
    """A layer's modules as transformers 5 holds them, with the experts stacked in two tensors.

    It saves them so with `save_original_format=False`.
    """

    router: str = "mlp.gate"
    experts: str = "mlp.experts"


class ExpertTensors(NamedTuple):
    """The names under which a checkpoint may hold one matrix of all of a layer's experts."""

    # Each with "{expert}" in it, or else one stack.
    published: tuple[str, ...]
    fused: str

    def each(self, experts: int) -> list[str]:
        """The published tensors, in the order of their rows in the stack."""
        numbers = range(1 if self.is_stacked else experts)
        return [name.format(expert=n) for n in numbers for name in self.published]

    @property
    def is_stacked(self) -> bool:
        return "{expert}" not in self.published[0]


@dataclass(frozen=True)
class ExpertLayout:
    """A mixture of experts, which takes the place of every layer's MLP."""

    count: int
    per_token: int
    intermediate_size: int
    # Whether the weights of a token's chosen experts are scaled to add up to 1.
    renormalize: bool
    # A published checkpoint's modules within a layer. A name with "{expert}" in it has a matrix for
    # each expert, and any other name has one tensor in which all the experts are stacked.
    router: str
    gate_up: tuple[str, ...]
    down: str
    fused: FusedModules = field(default_factory=FusedModules)

    def __post_init__(self) -> None:
        if self.per_token > self.count:
            raise SetupError(
                f"the model's num_experts_per_tok ({self.per_token}) is more than "
                f"its {self.count} experts"
            )

    def tensors(self, layer: str) -> list[ExpertTensors]:
        """Those of `gate_up` and those of `down`, in the layer that has this name."""
        return [
            ExpertTensors(
                tuple(f"{layer}.{module}.weight" for module in modules),
                f"{layer}.{self.fused.experts}.{fused}",
            )
            for modules, fused in ((self.gate_up, "gate_up_proj"), ((self.down,), "down_proj"))
        ]


class Family(msgspec.Struct, frozen=True, kw_only=True):
    """The fields are keys of config.json, with the defaults that transformers gives them.

    A subclass adds its own keys, and overrides the defaults and the methods in which it differs.
    """

    # The one class of transformers that the engine implements for this family.
    model_class: ClassVar[str]
    # Whether each query head and each key head goes through an RMSNorm.
    qk_norm: ClassVar[bool] = False
    # What `dtype: auto` means on a GPU.
    gpu_dtype: ClassVar[str] = "bfloat16"

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size = 2048
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: float = 10_000
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: Size | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None

    def biases(self) -> Biases:
        return Biases()

    def windows(self) -> Windows:
        return (None,) * self.num_hidden_layers

    def multipliers(self) -> Multipliers:
        return Multipliers()

    def experts(self) -> ExpertLayout | None:
        return None


def windows_by_type(layer_types: list[str], layers: int, window: int | None) -> Windows:
    by_type = {"full_attention": None, "sliding_attention": window}
    if unknown := set(layer_types) - set(by_type):
        raise unsupported(f"the layer type {min(unknown)!r}", ", ".join(by_type))
    if len(layer_types) != layers:
        raise SetupError(f"the model has {layers} layers but {len(layer_types)} layer_types")
    return tuple(by_type[layer_type] for layer_type in layer_types)
