"""LoRA adapters, mixed in one batch.

Each linear layer has the A and B matrices of all loaded adapters side by side. Every row goes
through all of them, and a mask between A and B keeps only its own adapter. That is two dense
matmuls, which need no custom kernel and fit in a CUDA graph; their cost grows with the slots and
the rank.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from safetensors.torch import load
from torch import Tensor

from protocol.errors import SetupError
from worker.engines.adapter_files import content_digest
from worker.engines.builtin.adapter_shapes import Adapter, AdapterSet
from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.linear import Linear, Scaled
from worker.engines.builtin.upload import upload
from worker.engines.builtin.weights import Weights


class _Halves(NamedTuple):
    a: Tensor  # [slot, fused module, rank, column]
    b: Tensor  # [row, slot, fused module, rank]


# An adapter's A and B matrices for each linear layer that it changes, on the host.
SlotContents = dict[tuple[int, str], _Halves]


class AdapterBank:
    adapters: AdapterSet

    def __init__(self, adapters: AdapterSet, model: Architecture, weights: Weights) -> None:
        self.model = model
        self._weights = weights
        self._dtype, self._device = weights.embedding.dtype, weights.embedding.device
        self._halves: dict[tuple[int, str], _Halves] = {}
        self._allocate(adapters)

    def __bool__(self) -> bool:
        """A bank with no slots takes no part in a step."""
        return bool(self.slots)

    @property
    def slots(self) -> int:
        return self.adapters.slots

    def extend(self, adapters: AdapterSet) -> None:
        """Takes a larger set, between two steps. The slots keep what they hold."""
        if adapters.has_the_room_of(self.adapters):
            self.adapters = adapters
        elif self._device.type == "cuda":
            # The KV cache has taken the spare memory, and the CUDA graphs point at these tensors.
            raise SetupError("there is no room on the GPU for another adapter: set enable_lora")
        else:
            self._allocate(adapters)

    def read(self, adapter: Adapter) -> SlotContents:
        """From its file. It touches no device, so any thread may do it while steps run."""
        files, key = adapter.files, f"adapters.{adapter.files.name}"
        tensors = load(adapter.path.read_bytes())
        # Cached KV goes by the adapter's id, so its files must still be those that made the id.
        if content_digest(files.folder, key) != files.digest:
            raise SetupError(f"{key}: {files.folder} has changed since it was added")
        contents: SlotContents = {}
        for delta in adapter.deltas:
            if (delta.layer, delta.linear) not in contents:
                modules, columns = self.model.linears[delta.linear]
                ranks = (len(modules), files.rank)
                contents[delta.layer, delta.linear] = _Halves(
                    torch.zeros(*ranks, columns, dtype=self._dtype),
                    torch.zeros(sum(modules.values()), *ranks, dtype=self._dtype),
                )
            a, b = (tensors[f"{delta.stem}.lora_{half}.weight"].float() for half in "AB")
            into = contents[delta.layer, delta.linear]
            into.a[delta.part, : len(a)] = a
            rows = slice(delta.first_row, delta.first_row + len(b))
            into.b[rows, delta.part, : len(a)] = b * delta.scale
        # Zero times NaN is NaN: one bad adapter would spoil every row.
        if not all(half.isfinite().all() for halves in contents.values() for half in halves):
            raise SetupError(f"{key}: {adapter.path} holds NaN or infinity as {self._dtype}")
        if self._device.type == "cuda":
            return {
                key: _Halves(a.pin_memory(), b.pin_memory()) for key, (a, b) in contents.items()
            }
        return contents

    def place(self, contents: SlotContents, slot: int) -> None:
        """Queued behind the steps that have been launched."""
        for key, (a, b) in self._halves.items():
            a[slot] = b[:, slot] = 0
            if own := contents.get(key):
                rank = own.a.shape[1]
                a[slot, :, :rank] = upload(own.a, self._device)
                b[:, slot, :, :rank] = upload(own.b, self._device)

    def _allocate(self, adapters: AdapterSet) -> None:
        zeros, grown = self._weights.embedding.new_zeros, {}
        for layer, name in adapters.linears:
            modules, columns = self.model.linears[name]
            ranks = (adapters.slots, len(modules), adapters.rank)
            a, b = zeros(*ranks, columns), zeros(sum(modules.values()), *ranks)
            if old := self._halves.get((layer, name)):
                slots, _, rank, _ = old.a.shape
                a[:slots, :, :rank], b[:, :slots, :, :rank] = old
            grown[layer, name] = _Halves(a, b)
        self.adapters, self._halves = adapters, grown
        self.slot_numbers = torch.arange(adapters.slots, device=self._device)
        self.by_linear: dict[Linear, _Halves] = {
            self._weights.layers[layer].linears[name]: halves
            for (layer, name), halves in grown.items()
        }


@dataclass(frozen=True, slots=True)
class StepAdapters:
    """The bank's adapters, as the rows of one step choose among them."""

    by_linear: Mapping[Linear, _Halves]
    # [row, slot, 1]: a mask of the slots that are not each row's own. None with no adapters.
    unchosen: Tensor | None = None

    @classmethod
    def of(cls, bank: AdapterBank | None, slots: Tensor) -> Self:
        if not bank:
            return cls({})
        return cls(bank.by_linear, (slots[:, None] != bank.slot_numbers)[:, :, None])

    def take(self, rows: Tensor) -> Self:
        if self.unchosen is None:
            return self
        return replace(self, unchosen=self.unchosen.index_select(0, rows))

    def changes(self, linear: Linear) -> bool:
        return linear in self.by_linear

    def multiply(self, linear: Linear, rows: Scaled) -> Scaled:
        out = linear.multiply(rows)
        if self.unchosen is None or (halves := self.by_linear.get(linear)) is None:
            return out
        low = rows.plain(halves.a.dtype) @ halves.a.flatten(0, 2).T
        low.view(len(low), len(halves.a), -1).masked_fill_(self.unchosen, 0)
        return Scaled(out.plain().addmm_(low, halves.b.flatten(1).T))
