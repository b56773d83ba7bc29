"""The forward pass, written once over the operations that each device supplies."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from worker.engines.builtin.sampling import Draws
from worker.engines.builtin.weights import Weights
from worker.engines.paged.runner import Chunk

StepT = TypeVar("StepT", contravariant=True)


class Ops(Protocol[StepT]):
    """All but the matrix products. Tensors have a row for each token, chunk after chunk."""

    def add_norm(self, update: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
        """Add `update` to `residual` in place, and return the sum's RMSNorm."""

    def attend(self, qkv: Tensor, qk_norm: Tensor | None, layer: int, step: StepT) -> Tensor:
        """Rotate queries and keys, store keys and values, and attend. May overwrite `qkv`."""

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        """SiLU of each row's first half, times its second half."""


class Backend(Protocol):
    """A model and its KV pool on one kind of device. Neither call waits for the device."""

    def hidden(self, chunks: Sequence[Chunk]) -> Tensor:
        """Write the chunks' KV. Returns each token's final state, valid until the next call."""

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """A token for each row. May overwrite `logits`."""


def forward(weights: Weights, ops: Ops[StepT], tokens: Tensor, step: StepT) -> Tensor:
    """The final hidden state of every token, ready for the output head."""
    update = torch.nn.functional.embedding(tokens, weights.embedding)
    residual = torch.zeros_like(update)
    for index, layer in enumerate(weights.layers):
        hidden = ops.add_norm(update, residual, layer.attention_norm)
        update = layer.output(ops.attend(layer.qkv(hidden), layer.qk_norm, index, step))
        hidden = ops.add_norm(update, residual, layer.mlp_norm)
        update = layer.down(ops.silu_mul(layer.gate_up(hidden)))
    return ops.add_norm(update, residual, weights.final_norm)


def sampled_rows(chunks: Sequence[Chunk]) -> list[int]:
    """The last row of each chunk that has `sampling`."""
    rows, end = [], 0
    for chunk in chunks:
        end += len(chunk.tokens)
        if chunk.sampling is not None:
            rows.append(end - 1)
    return rows
