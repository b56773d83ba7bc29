"""A model on one GPU: graphs for decode-only steps, and eager launches for the rest."""

from collections.abc import Sequence

import torch
from torch import Tensor

from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.cuda.attention import Tiling
from worker.engines.builtin.cuda.graphs import DecodeGraphs
from worker.engines.builtin.cuda.ops import TritonOps
from worker.engines.builtin.cuda.sampling import sample
from worker.engines.builtin.cuda.step import Packer, Step
from worker.engines.builtin.forward import forward
from worker.engines.builtin.kv_pool import KvPool
from worker.engines.builtin.sampling import Draws
from worker.engines.builtin.upload import upload
from worker.engines.builtin.weights import Weights
from worker.engines.paged.runner import Chunk
from worker.settings import EngineSpec


class CudaBackend:
    def __init__(
        self,
        spec: EngineSpec,
        model: Architecture,
        weights: Weights,
        pool: KvPool,
        rotations: Tensor,
    ) -> None:
        self._device = pool.values.device
        gpu = torch.cuda.get_device_properties(self._device)
        tiling = Tiling.choose(
            model.head_dim, pool.values.dtype, gpu.shared_memory_per_multiprocessor
        )
        decode_programs = gpu.multi_processor_count * tiling.decode_programs_per_sm
        self._weights = weights
        self._ops = TritonOps(model, pool, rotations, tiling)
        self._packer = Packer(
            block_tokens=spec.block_tokens,
            tile_rows=tiling.prefill_rows,
            target_parts=max(1, decode_programs // model.kv_heads),
        )
        self._graphs = DecodeGraphs(
            self._forward,
            self._packer,
            max_sequences=min(spec.batching.max_sequences, spec.batching.step_tokens),
            max_table_blocks=-(-spec.max_context_tokens // spec.block_tokens),
            device=self._device,
        )

    def hidden(self, chunks: Sequence[Chunk]) -> Tensor:
        if len(chunks) <= self._graphs.max_sequences and all(len(c.tokens) == 1 for c in chunks):
            return self._graphs.run(chunks)
        packed, layout = self._packer.pack(chunks)
        return self._forward(Step.view(upload(packed, self._device), layout))

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        return sample(logits, draws)

    def _forward(self, step: Step) -> Tensor:
        return forward(self._weights, self._ops, step.tokens, step)
