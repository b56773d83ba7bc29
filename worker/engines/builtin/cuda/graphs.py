"""CUDA graphs of decode-only steps, which would otherwise wait on Python's kernel launches."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from worker.engines.builtin.cuda.step import Packer, Step
from worker.engines.paged.runner import Chunk

# Padding is cheap, as matrix products work in tiles of rows and padding rows skip attention.
_BATCH_SIZES = (1, 2, 4, 8, *range(16, 257, 16), *range(288, 1025, 32))


class DecodeGraphs:
    """A graph for each padded batch size. They share their input, output and working memory."""

    def __init__(
        self,
        forward: Callable[[Step], Tensor],
        packer: Packer,
        max_sequences: int,
        max_table_blocks: int,
        device: torch.device,
    ) -> None:
        self.max_sequences = min(max_sequences, _BATCH_SIZES[-1])
        self._sizes = [size for size in _BATCH_SIZES if size < self.max_sequences]
        self._sizes.append(self.max_sequences)
        self._packer = packer
        header_size = packer.decode_layout(self.max_sequences).header_size
        input_size = header_size + self.max_sequences * max_table_blocks
        self._input = torch.zeros(input_size, dtype=torch.int32, device=device)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

        self._output = forward(self._padding_step(self.max_sequences))
        pool = torch.cuda.graph_pool_handle()
        # Largest first, so that the others fit in the memory that it frees.
        for size in reversed(self._sizes):
            step = self._padding_step(size)
            forward(step)  # cuBLAS may load code for a new shape, which a capture does not allow.
            self._graphs[size] = graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                self._output[:size] = forward(step)
            graph.replay()  # The first launch also uploads the graph.

    def run(self, chunks: Sequence[Chunk]) -> Tensor:
        """The final hidden states of one-token chunks, valid until the next call."""
        size = self._sizes[bisect_left(self._sizes, len(chunks))]
        self._load(chunks, size)
        self._graphs[size].replay()
        return self._output[: len(chunks)]

    def _load(self, chunks: Sequence[Chunk], size: int) -> None:
        packed, _ = self._packer.pack(chunks, self._packer.decode_layout(size))
        self._input[: len(packed)].copy_(packed.pin_memory(), non_blocking=True)

    def _padding_step(self, size: int) -> Step:
        self._load([], size)
        return Step.view(self._input, self._packer.decode_layout(size))
