"""The forward pass, written once over the operations that each device supplies."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from worker.engines.builtin.linear import Scaled
from worker.engines.builtin.lora import AdapterBank, StepAdapters
from worker.engines.builtin.mlp import Activation
from worker.engines.builtin.sampling import Draws
from worker.engines.builtin.weights import Weights
from worker.engines.paged.runner import Chunk
from worker.engines.paged.shared_prefixes import PrefixSharing


class StepRows(Protocol):
    @property
    def tokens(self) -> Tensor: ...

    @property
    def adapter_slots(self) -> Tensor: ...

    @property
    def padding(self) -> Tensor | None:
        """Negative for each row that only pads the step to the size of a CUDA graph."""


StepT = TypeVar("StepT", bound=StepRows, contravariant=True)


class Ops(Activation, Protocol[StepT]):
    """All but the linear layers. Tensors have a row for each token, chunk after chunk.

    With `fp8`, a result is as `linear.quantize` would give it.
    """

    def embed(self, tokens: Tensor, table: Tensor) -> tuple[Scaled, Tensor]:
        """The `update` and the `residual` from which `add_norm` makes the first layer's input."""

    def add_norm(self, update: Scaled, residual: Tensor, weight: Tensor, fp8: bool) -> Scaled:
        """Add `update`, times the model's residual multiplier, to `residual` in place. Returns the
        sum's RMSNorm."""

    def attend(
        self, qkv: Scaled, qk_norm: Tensor | None, layer: int, step: StepT, fp8: bool
    ) -> Scaled:
        """Rotate queries and keys, store keys and values, and attend. May overwrite `qkv`."""


class Backend(Protocol):
    """A model and its KV pool on one kind of device. Neither call waits for the device."""

    # None if each sequence reads all of its own context.
    prefix_sharing: PrefixSharing | None

    def hidden(self, chunks: Sequence[Chunk], wanted: Tensor | None) -> Tensor:
        """Write the chunks' KV. Returns what `Network.forward` does, valid until the next call."""

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """A token for each row. May overwrite `logits`."""


class Network:
    def __init__(self, weights: Weights, adapters: AdapterBank | None, most_draws: int) -> None:
        self.weights = weights
        self._adapters = adapters
        # The last step's draws, which is where a `pending_token` is found.
        self.drawn = weights.embedding.new_zeros(most_draws, dtype=torch.int32)

    def forward(self, ops: Ops[StepT], step: StepT, wanted: Tensor | None = None) -> Tensor:
        """The final hidden state of the `wanted` rows, or of all, ready for the output head."""
        lora, padding = StepAdapters.of(self._adapters, step.adapter_slots), step.padding
        pending = self.drawn.index_select(0, (~step.tokens).clamp_(min=0))
        tokens = torch.where(step.tokens < 0, pending, step.tokens)
        update, residual = ops.embed(tokens, self.weights.embedding)
        for index, layer in enumerate(self.weights.layers):
            hidden = ops.add_norm(update, residual, layer.attention_norm, layer.qkv.is_fp8)
            qkv = lora.multiply(layer.qkv, hidden)
            hidden = ops.attend(qkv, layer.qk_norm, index, step, layer.output.is_fp8)
            if wanted is not None and layer is self.weights.layers[-1]:
                # All KV is written, so the rest of this layer matters only to rows that are read.
                hidden, residual = hidden.take(wanted), residual.index_select(0, wanted)
                lora = lora.take(wanted)
                # Padding comes last. None in its place would need kernels of its own.
                padding = None if padding is None else padding[: len(wanted)]
                if not len(wanted):
                    return residual
            update = lora.multiply(layer.output, hidden)
            hidden = ops.add_norm(update, residual, layer.mlp_norm, layer.mlp.is_fp8)
            update = layer.mlp(hidden, ops, lora, padding)
        return ops.add_norm(update, residual, self.weights.final_norm, False).values


def sampled_rows(chunks: Sequence[Chunk]) -> list[int]:
    """The last row of each chunk that has `sampling`."""
    rows, end = [], 0
    for chunk in chunks:
        end += len(chunk.tokens)
        if chunk.sampling is not None:
            rows.append(end - 1)
    return rows
