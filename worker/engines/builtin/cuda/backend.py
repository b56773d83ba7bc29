"""A model on one GPU."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.cuda.graphs import StepGraphs
from worker.engines.builtin.cuda.ops import TritonOps
from worker.engines.builtin.cuda.sampling import sample
from worker.engines.builtin.cuda.tiling import Tiling
from worker.engines.builtin.forward import Network
from worker.engines.builtin.kv_pool import KvPool
from worker.engines.builtin.sampling import Draws
from worker.engines.paged.runner import Chunk
from worker.settings import EngineSpec


class CudaBackend:
    def __init__(
        self,
        spec: EngineSpec,
        model: Architecture,
        network: Network,
        pool: KvPool,
        rotations: Tensor,
    ) -> None:
        device, weights = pool.values.device, network.weights
        gpu = torch.cuda.get_device_properties(device)
        tiling = Tiling.choose(
            model.head_dim,
            weights.embedding.dtype,
            pool.values.dtype,
            gpu.shared_memory_per_multiprocessor,
        )
        packer = tiling.packer(model, spec.block_tokens, gpu.multi_processor_count)
        self.prefix_sharing = packer.sharing
        ops = TritonOps(model, pool, weights.kv_scales, rotations, tiling, packer)
        self._graphs = StepGraphs(
            partial(network.forward, ops),
            packer,
            spec.batching,
            max_table_blocks=-(-spec.max_context_tokens // spec.block_tokens),
            device=device,
        )

    def hidden(self, chunks: Sequence[Chunk], wanted: Tensor | None) -> Tensor:
        return self._graphs.run(chunks, wanted)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        return sample(logits, draws)
