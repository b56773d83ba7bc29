"""CUDA graphs of the steps that are short enough to wait on Python's kernel launches."""

import gc
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from worker.engines.builtin.cuda.packer import Packer
from worker.engines.builtin.cuda.step import Layout, Step
from worker.engines.builtin.upload import upload
from worker.engines.paged.runner import Chunk
from worker.settings import Batching

# Padding is cheap, as matmuls work in tiles of rows and padding rows skip attention.
_DECODE_ROWS = (1, 2, 4, 8, *range(16, 257, 16), *range(288, 1025, 32))
_MIXED_ROWS = (16, 32, *range(64, 512, 64), *range(512, 2049, 128))
# Each prompt in a step may end in a tile that it does not fill. A step with more has no graph.
_MOST_PROMPTS = 8


class GraphLayouts:
    """The padded layouts that have a graph."""

    def __init__(self, packer: Packer, batching: Batching) -> None:
        sequences = min(batching.max_sequences, batching.step_tokens)
        decode = sorted({min(rows, sequences) for rows in _DECODE_ROWS})
        mixed = sorted({min(rows, batching.step_tokens) for rows in _MIXED_ROWS})
        # By whether a step has prompts, and whether it has shared prefixes. Smallest first.
        self._by_kind: dict[tuple[bool, bool], list[Layout]] = {}
        for shares in (False, True) if packer.sharing else (False,):
            capacity = partial(packer.capacity, with_prefixes=shares)
            self._by_kind[False, shares] = [capacity(rows, 0, rows) for rows in decode]
            self._by_kind[True, shares] = [
                capacity(rows, rows // packer.tile_rows + _MOST_PROMPTS, min(rows, sequences))
                for rows in mixed
            ]

    def __iter__(self) -> Iterator[Layout]:
        return chain.from_iterable(self._by_kind.values())

    def padded(self, exact: Layout) -> Layout:
        """`exact` itself if no graph has room for the step."""
        layouts = self._by_kind[exact.tiles > 0, exact.prefix_parts > 0]
        fitting = next((each for each in layouts if each.rows >= exact.rows), exact)
        return fitting if fitting.holds(exact) else exact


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
        self._layouts = GraphLayouts(packer, batching)
        layouts = sorted(self._layouts, reverse=True)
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
        packed, layout = self._packer.pack(chunks, self._layouts.padded)
        if (graph := self._graphs.get(layout)) is None:
            return self._forward(Step.view(upload(packed, self._input.device), layout), wanted)
        self._load(packed)
        graph.replay()
        if wanted is not None:
            return self._output.index_select(0, wanted)
        return self._output[: sum(len(chunk.tokens) for chunk in chunks)]

    def _load(self, packed: Tensor) -> None:
        self._input[: len(packed)].copy_(packed.pin_memory(), non_blocking=True)

    def _padding_step(self, layout: Layout) -> Step:
        self._load(self._packer.pack([], lambda _: layout)[0])
        return Step.view(self._input, layout)
