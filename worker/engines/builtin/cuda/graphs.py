"""CUDA graphs of the steps that are short enough to wait on Python's kernel launches."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from worker.engines.builtin.cuda.step import Layout, Packer, Step
from worker.engines.builtin.upload import upload
from worker.engines.paged.runner import Chunk
from worker.settings import Batching

# Padding is cheap, as matmuls work in tiles of rows and padding rows skip attention.
_DECODE_ROWS = (1, 2, 4, 8, *range(16, 257, 16), *range(288, 1025, 32))
_MIXED_ROWS = (16, 32, *range(64, 512, 64), *range(512, 2049, 128))
# Each prompt in a step may end in a tile that it does not fill. A step with more has no graph.
_MOST_PROMPTS = 8


def graph_layouts(packer: Packer, batching: Batching) -> tuple[list[Layout], list[Layout]]:
    """For steps that only decode and for those with prompts, smallest first."""
    sequences = min(batching.max_sequences, batching.step_tokens)

    def sizes(choices: Sequence[int], most: int) -> list[int]:
        return sorted({min(rows, most) for rows in choices})

    decode = [Layout(rows, 0, packer.most_parts(rows)) for rows in sizes(_DECODE_ROWS, sequences)]
    mixed = [
        Layout(
            rows, rows // packer.tile_rows + _MOST_PROMPTS, packer.most_parts(min(rows, sequences))
        )
        for rows in sizes(_MIXED_ROWS, batching.step_tokens)
    ]
    return decode, mixed


class StepGraphs:
    """A graph for each padded layout. They share their input, output and working memory."""

    def __init__(
        self,
        forward: Callable[[Step, Tensor | None], Tensor],
        packer: Packer,
        batching: Batching,
        max_table_blocks: int,
        device: torch.device,
    ) -> None:
        self._forward = forward
        self._packer = packer
        self._decode, self._mixed = graph_layouts(packer, batching)
        layouts = sorted([*self._decode, *self._mixed], reverse=True)
        header_size = max(layout.header_size for layout in layouts)
        input_size = header_size + batching.max_sequences * max_table_blocks
        self._input = torch.zeros(input_size, dtype=torch.int32, device=device)
        self._graphs: dict[Layout, torch.cuda.CUDAGraph] = {}

        self._output = forward(self._padding_step(layouts[0]), None)
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        # Not torch.cuda.graph, which empties the allocator's cache at every capture.
        gc.collect()  # Garbage that freed GPU memory in the middle of a capture would spoil it.
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            # Largest first, so that the others fit in the memory that it frees.
            for layout in layouts:
                step = self._padding_step(layout)
                # cuBLAS may load code for a new shape, which a capture forbids.
                forward(step, None)
                self._graphs[layout] = graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                self._output[: layout.rows] = forward(step, None)
                graph.capture_end()
                graph.replay()  # The first launch also uploads the graph.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def run(self, chunks: Sequence[Chunk], wanted: Tensor | None) -> Tensor:
        """The final hidden states, valid until the next call. A step with no graph runs without."""
        packed, layout = self._packer.pack(chunks, self._padded)
        if (graph := self._graphs.get(layout)) is None:
            return self._forward(Step.view(upload(packed, self._input.device), layout), wanted)
        self._load(packed)
        graph.replay()
        if wanted is not None:
            return self._output.index_select(0, wanted)
        return self._output[: sum(len(chunk.tokens) for chunk in chunks)]

    def _padded(self, exact: Layout) -> Layout:
        layouts = self._mixed if exact.tiles else self._decode
        for layout in layouts[bisect_left(layouts, (exact.rows,)) :][:1]:
            if exact.tiles <= layout.tiles and exact.parts <= layout.parts:
                return layout
        return exact

    def _load(self, packed: Tensor) -> None:
        self._input[: len(packed)].copy_(packed.pin_memory(), non_blocking=True)

    def _padding_step(self, layout: Layout) -> Step:
        self._load(self._packer.pack([], lambda _: layout)[0])
        return Step.view(self._input, layout)
