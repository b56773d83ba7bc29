"""The CPU path, in plain PyTorch. It is also the reference for the Triton kernels.

A call costs more than most of the arithmetic here, so whatever the layers share is in the step.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding, rms_norm, scaled_dot_product_attention, silu

from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.forward import Network
from worker.engines.builtin.kv_pool import KvPool
from worker.engines.builtin.linear import FP8, Scaled, quantize, to_fp8
from worker.engines.builtin.sampling import Draws, sample
from worker.engines.paged.runner import Chunk
from worker.engines.paged.shared_prefixes import PrefixSharing


@dataclass(frozen=True)
class _Group:
    """Chunks of one length and similar contexts, which attend in one padded call."""

    rows: Tensor  # [chunk, query]
    context: Tensor  # [key or value, chunk, KV head, context]: vectors of the pool's first layer
    mask: Tensor  # [chunk, 1, query, context]: added to the scores


@dataclass(frozen=True)
class TorchStep:
    tokens: Tensor
    adapter_slots: Tensor
    # [row, 1, head_dim]: the factors of each value, and of the other one of its pair.
    cosines: Tensor
    sines: Tensor
    destinations: Tensor  # [row, key or value, KV head]: vectors of the pool's first layer
    groups_by_window: dict[int | None, list[_Group]]
    padding = None


class TorchOps:
    """Treats the pool as a list of head-sized vectors, so that any gather is one index_select."""

    def __init__(
        self,
        model: Architecture,
        pool: KvPool,
        kv_scales: Sequence[tuple[float, float]],
        rotations: Tensor,
    ) -> None:
        self._model = model
        self._rotations = rotations
        self._block_tokens = pool.block_tokens
        # As bytes in FP8, which few of torch's CPU kernels take.
        self._vectors = (pool.bytes if pool.is_fp8 else pool.values).view(-1, model.head_dim)
        self._kv_scales = torch.tensor(kv_scales) if pool.is_fp8 else None
        self._layer_vectors = 2 * model.kv_heads * pool.block_tokens
        self._head_offsets = torch.arange(0, self._layer_vectors, pool.block_tokens).view(2, -1)

    def plan(self, chunks: Sequence[Chunk]) -> TorchStep:
        positions = [torch.arange(c.start, c.start + len(c.tokens)) for c in chunks]
        slots = torch.cat([self._slots(c, p) for c, p in zip(chunks, positions, strict=True)])
        cos, sin = self._rotations[torch.cat(positions), None].chunk(2, dim=-1)
        return TorchStep(
            tokens=torch.tensor([token for chunk in chunks for token in chunk.tokens]),
            adapter_slots=torch.tensor([c.adapter_slot for c in chunks for _ in c.tokens]),
            cosines=torch.cat([cos, cos], dim=-1),
            sines=torch.cat([-sin, sin], dim=-1),
            destinations=slots[:, None, None] + self._head_offsets,
            groups_by_window={w: self._groups(chunks, w) for w in set(self._model.windows)},
        )

    def embed(self, tokens: Tensor, table: Tensor) -> tuple[Scaled, Tensor]:
        rows = embedding(tokens, table).mul_(self._model.multipliers.embedding)
        return Scaled(torch.zeros_like(rows)), rows

    def add_norm(self, update: Scaled, residual: Tensor, weight: Tensor, fp8: bool) -> Scaled:
        total = residual.add_(update.plain(), alpha=self._model.multipliers.residual)
        return _result(rms_norm(total, weight.shape, weight, self._model.norm_eps), fp8)

    def silu_mul(self, gate_up: Scaled, fp8: bool) -> Scaled:
        gate, up = gate_up.plain().chunk(2, dim=1)
        return _result(silu(gate).mul_(up), fp8)

    def attend(
        self, qkv: Scaled, qk_norm: Tensor | None, layer: int, step: TorchStep, fp8: bool
    ) -> Scaled:
        model = self._model
        heads = qkv.plain().view(len(qkv.values), -1, model.head_dim)
        queries, keys, _ = heads.split_with_sizes([model.heads, model.kv_heads, model.kv_heads], 1)
        if qk_norm is not None:
            for part, weight in zip((queries, keys), qk_norm, strict=True):
                part.copy_(rms_norm(part, weight.shape, weight, model.norm_eps))
        turned = heads[:, : -model.kv_heads]
        partners = turned.roll(model.head_dim // 2, dims=-1)
        torch.addcmul(turned * step.cosines, partners, step.sines, out=turned)
        vectors = self._vectors[layer * self._layer_vectors :]
        new = heads[:, model.heads :].unflatten(1, (2, -1))  # type: ignore[no-untyped-call]
        if self._kv_scales is not None:
            new = to_fp8(new / self._kv_scales[layer].view(2, 1, 1)).view(torch.uint8)
        vectors[step.destinations] = new

        groups = step.groups_by_window[model.windows[layer]]
        if len(groups) == 1:
            # It has every row, in order.
            by_chunk = queries.view(*groups[0].rows.shape, *queries.shape[1:])
            out = self._attend_group(by_chunk, vectors, groups[0], layer)
        else:
            out = heads.new_empty(queries.shape)
            for group in groups:
                out[group.rows] = self._attend_group(queries[group.rows], vectors, group, layer)
        return _result(out.reshape(len(heads), -1), fp8)

    def _attend_group(self, queries: Tensor, vectors: Tensor, group: _Group, layer: int) -> Tensor:
        context = vectors.index_select(0, group.context.view(-1)).view(*group.context.shape, -1)
        if self._kv_scales is not None:
            scales = self._kv_scales[layer].view(2, 1, 1, 1, 1)
            context = (context.view(FP8).float() * scales).to(queries.dtype)
        keys, values = context.unbind()
        return _attention(queries, keys, values, group.mask, self._model.multipliers.attention)

    def _slots(self, chunk: Chunk, positions: Tensor) -> Tensor:
        """Each position's first vector: that of the first key head in the first layer."""
        blocks = torch.tensor(chunk.blocks)[positions // self._block_tokens]
        return blocks * (self._model.layers * self._layer_vectors) + positions % self._block_tokens

    def _groups(self, chunks: Sequence[Chunk], window: int | None) -> list[_Group]:
        members: defaultdict[tuple[int, int], list[tuple[Chunk, int, range]]] = defaultdict(list)
        row = 0
        for chunk in chunks:
            first_seen = max(0, chunk.start - window + 1) if window else 0
            seen = range(first_seen, chunk.start + len(chunk.tokens))
            # Contexts within a factor of two share a group, which bounds the padding.
            members[len(chunk.tokens), len(seen).bit_length()].append((chunk, row, seen))
            row += len(chunk.tokens)
        return [self._group(group, window) for group in members.values()]

    def _group(self, members: list[tuple[Chunk, int, range]], window: int | None) -> _Group:
        queries = torch.arange(len(members[0][0].tokens))
        columns = torch.arange(max(len(seen) for _, _, seen in members))
        rows, slots, visible = [], [], []
        for chunk, row, seen in members:
            positions = seen.start + columns
            rows.append(row + queries)
            # Padding repeats the last position: a mask would not hide NaN in an unused slot.
            slots.append(self._slots(chunk, positions.clamp(max=seen[-1])))
            own = chunk.start + queries[:, None]
            causal = positions <= own
            visible.append(causal & (positions > own - window) if window else causal)
        context = torch.stack(slots)[None, :, None, :] + self._head_offsets[:, None, :, None]
        mask = torch.where(torch.stack(visible)[:, None], 0.0, -torch.inf)
        return _Group(torch.stack(rows), context.contiguous(), mask)


def _result(rows: Tensor, fp8: bool) -> Scaled:
    return quantize(rows) if fp8 else Scaled(rows)


def _attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None
) -> Tensor:
    """Queries and the result are [chunk, query, head, head_dim]."""
    chunks, query_count, _, head_dim = queries.shape
    if query_count == 1:
        # Heads that share a KV head pose as its queries, so that it is read once.
        grouped = queries.view(chunks, keys.shape[1], -1, head_dim)
        out = scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
        return out.reshape(queries.shape)
    by_head = queries.transpose(1, 2)
    out = scaled_dot_product_attention(by_head, keys, values, mask, scale=scale, enable_gqa=True)
    return out.transpose(1, 2)


class CpuBackend:
    prefix_sharing: PrefixSharing | None = None

    def __init__(self, network: Network, ops: TorchOps) -> None:
        self._network = network
        self._ops = ops

    def hidden(self, chunks: Sequence[Chunk], wanted: Tensor | None) -> Tensor:
        return self._network.forward(self._ops, self._ops.plan(chunks), wanted)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        return sample(logits, draws)
