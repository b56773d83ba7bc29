"""LoRA adapters, mixed in one batch.

Each linear layer has the A and B matrices of all loaded adapters side by side. Every row goes
through all of them, and a mask between A and B keeps only its own adapter. That is two dense
matmuls, which need no custom kernel and fit in a CUDA graph; their cost grows with the slots and
the rank.
"""

from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from worker.engines.builtin.adapter_shapes import AdapterSet
from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.linear import Linear, Scaled
from worker.engines.builtin.upload import upload
from worker.engines.builtin.weights import Weights


class _Halves(NamedTuple):
    a: Tensor  # [slot, fused module, rank, column]
    b: Tensor  # [row, slot, fused module, rank]


# One slot's part of each linear layer's A and B matrices, on the host.
SlotContents = dict[tuple[int, str], _Halves]


class AdapterBank:
    def __init__(self, adapters: AdapterSet, model: Architecture, weights: Weights) -> None:
        self.slots = adapters.slots
        self._adapters = adapters.adapters
        self._dtype, self._device = weights.embedding.dtype, weights.embedding.device
        self._slot_numbers = torch.arange(self.slots, device=self._device)
        self._halves: dict[tuple[int, str], _Halves] = {}
        for layer, name in adapters.linears:
            modules, columns = model.linears[name]
            ranks = (self.slots, len(modules), adapters.rank)
            zeros = weights.embedding.new_zeros
            halves = _Halves(zeros(*ranks, columns), zeros(sum(modules.values()), *ranks))
            self._halves[layer, name] = halves
        self._by_linear: dict[Linear, _Halves] = {
            weights.layers[layer].linears[name]: halves
            for (layer, name), halves in self._halves.items()
        }

    def read(self, name: str) -> SlotContents:
        """From its file. It touches no device, so any thread may do it while steps run."""
        adapter = self._adapters[name]
        if adapter.path.stat().st_mtime_ns != adapter.modified_ns:
            raise OSError(f"{adapter.path} has changed since the worker started")
        tensors = load_file(adapter.path)
        contents = {
            key: _Halves(*(torch.zeros(half.shape, dtype=self._dtype) for half in (a[0], b[:, 0])))
            for key, (a, b) in self._halves.items()
        }
        for delta in adapter.deltas:
            a, b = (tensors[f"{delta.stem}.lora_{half}.weight"].float() for half in "AB")
            into = contents[delta.layer, delta.linear]
            into.a[delta.part, : len(a)] = a
            rows = slice(delta.first_row, delta.first_row + len(b))
            into.b[rows, delta.part, : len(a)] = b * delta.scale
        # Zero times NaN is NaN: one bad adapter would spoil every row.
        if not all(half.isfinite().all() for halves in contents.values() for half in halves):
            raise ValueError(f"{adapter.path} holds NaN or infinity as {self._dtype}")
        if self._device.type == "cuda":
            return {
                key: _Halves(a.pin_memory(), b.pin_memory()) for key, (a, b) in contents.items()
            }
        return contents

    def place(self, contents: SlotContents, slot: int) -> None:
        """Queued behind the steps that have been launched."""
        for key, (a, b) in self._halves.items():
            a[slot] = upload(contents[key].a, self._device)
            b[:, slot] = upload(contents[key].b, self._device)

    def unchosen(self, slots: Tensor) -> Tensor:
        """A mask of the slots that are not each row's own."""
        return (slots[:, None] != self._slot_numbers)[:, :, None]

    def add(self, linear: Linear, rows: Scaled, out: Scaled, unchosen: Tensor) -> Scaled:
        """Adds the adapters' part to `out`, which is the layer's output for `rows` and may be
        overwritten."""
        if (halves := self._by_linear.get(linear)) is None:
            return out
        low = rows.plain(self._dtype) @ halves.a.flatten(0, 2).T
        low.view(len(low), self.slots, -1).masked_fill_(unchosen, 0)
        return Scaled(out.plain().addmm_(low, halves.b.flatten(1).T))
