"""The `Runner` of the builtin engine: a model, its KV pool and its sampler on one device."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import psutil
import torch
from torch import Tensor

from protocol.errors import SetupError
from protocol.worker_pb2 import Sampling, WorkOrder
from worker.engines.builtin.adapter_shapes import AdapterSet
from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.cpu import CpuBackend, TorchOps
from worker.engines.builtin.forward import Backend, Network, sampled_rows
from worker.engines.builtin.free_memory import wait_for_share
from worker.engines.builtin.host_pool import HostPool
from worker.engines.builtin.kv_pool import KvPool
from worker.engines.builtin.linear import FP8
from worker.engines.builtin.lora import AdapterBank
from worker.engines.builtin.options.logprobs import wants_prompt_scores
from worker.engines.builtin.options.step import OptionSampler, OptionStep, PendingDraws
from worker.engines.builtin.rope import rotation_table
from worker.engines.builtin.sampling import Draws
from worker.engines.builtin.sizing import GIB, Footprint, Precision
from worker.engines.builtin.upload import upload_indices
from worker.engines.builtin.weight_sources import Checkpoint, RandomWeights, WeightSource
from worker.engines.builtin.weights import load_weights
from worker.engines.paged.runner import Chunk, Drawn, TokenHistory
from worker.settings import EngineSpec


class BuiltinRunner:
    def __init__(self, spec: EngineSpec, blocks: int | None = None) -> None:
        """Load the model and warm up. Raises SetupError if the model or the device will not do.

        `blocks` is for a draft model, whose room its target has left.
        """
        # Names a part of a step for Nsight Systems. CPU builds of torch have no NVTX.
        self.nvtx_range: Callable[[str], AbstractContextManager[object]] = (
            torch.cuda.nvtx.range if spec.gpus else nullcontext
        )
        folder = spec.model.folder(weights=spec.weights == "checkpoint")
        model = Architecture.read(folder)
        source: WeightSource = (
            RandomWeights.of(model) if spec.weights == "random" else Checkpoint(folder)
        )
        self.vocab_size = model.vocab_size
        self.precision = precision = Precision.of(spec, model)
        self._device = _device(spec, precision)
        # Waits for the step that was launched last, and gives its tokens.
        self._last_tokens: Callable[[], list[int]] = list
        dtype = getattr(torch, precision.dtype)
        kv_dtype = FP8 if precision.kv_dtype == "fp8" else dtype
        blocks = blocks or _pool_blocks(spec, Footprint.of(spec, model))
        try:
            self.weights = load_weights(model, source, dtype, self._device, to_fp8=precision.to_fp8)
            self.adapters = AdapterBank(AdapterSet.read(spec, model), model, self.weights)
            self._network = Network(self.weights, self.adapters, spec.batching.max_sequences)
            torch.cuda.empty_cache()  # The pool does not come from torch's allocator.
            self.memory = KvPool(model, blocks, spec.block_tokens, kv_dtype, self._device)
            self._backend = self._build_backend(spec, model)
            self._options = OptionSampler(self._backend, self._network, spec.batching.max_sequences)
            self._warm_up(spec)
        except (MemoryError, torch.OutOfMemoryError):
            raise SetupError(
                f"{self._device} ran out of memory for the model and "
                f"{blocks * spec.block_tokens} tokens of KV: set a lower kv_cache_tokens, "
                "or stop other processes that use the device"
            ) from None
        self.prefix_sharing = self._backend.prefix_sharing
        self.host = _host_pool(spec, self.memory)

    def run(self, chunks: Sequence[Chunk]) -> Drawn:
        return self.launch(chunks)() if chunks else Drawn([])

    @torch.inference_mode()
    def launch(self, chunks: Sequence[Chunk]) -> Callable[[], Drawn]:
        """Queue a step on the device. What it returns waits for the step, on any thread.

        A grammar's mask needs the previous step's token. The masks are waited for here, but only
        once this step's forward pass is queued, so that the device is kept busy.
        """
        began_s = time.perf_counter()
        has_options = any(chunk.history for chunk in chunks)
        options = self._options.begin(chunks, self._last_tokens) if has_options else None
        with self.nvtx_range("baton.forward"):
            rows = sampled_rows(chunks)
            hidden = self._hidden(chunks, rows)
        with self.nvtx_range("baton.logits"):
            logits = self._logits(hidden, rows)
        with self.nvtx_range("baton.sample"):
            pending = self._draw(chunks, options, hidden, logits)
        self._network.drawn[: len(pending.tokens)] = pending.tokens
        self._last_tokens = tokens = _download(pending.tokens)
        waited_s = options.waited_s if options else 0
        # A CPU has done the whole step by now.
        launch_s = time.perf_counter() - began_s - waited_s if hidden.is_cuda else 0

        def finish() -> Drawn:
            drawn = pending.read(tokens())
            drawn.launch_s = launch_s
            return drawn

        return finish

    @torch.inference_mode()
    def logits(self, chunks: Sequence[Chunk]) -> Tensor:
        """`run` up to the logits: a row for each chunk with `sampling`. A GPU is not awaited."""
        rows = sampled_rows(chunks)
        return self._logits(self._hidden(chunks, rows), rows)

    def _hidden(self, chunks: Sequence[Chunk], rows: list[int]) -> Tensor:
        """The final states of `rows` or, if a prompt is to be scored, of every token."""
        tokens = sum(len(chunk.tokens) for chunk in chunks)
        wants_all = len(rows) == tokens or any(map(wants_prompt_scores, chunks))
        wanted = None if wants_all else upload_indices(rows, self._device)
        return self._backend.hidden(chunks, wanted)

    def _draw(
        self, chunks: Sequence[Chunk], options: OptionStep | None, hidden: Tensor, logits: Tensor
    ) -> PendingDraws:
        # A GPU is still in the forward pass, so preparing the draws costs the step nothing.
        if options:
            return self._options.draw(options, hidden, logits)
        if not len(logits):
            return PendingDraws(self._network.drawn[:0])
        return PendingDraws(self._backend.sample(logits, Draws.of(chunks, self.vocab_size)))

    def _logits(self, hidden: Tensor, rows: list[int]) -> Tensor:
        # Queued while the layers run, so the head gains nothing from being in a CUDA graph.
        if len(rows) < len(hidden):
            hidden = hidden.index_select(0, upload_indices(rows, self._device))
        return self.weights.head(hidden)

    @torch.inference_mode()
    def _build_backend(self, spec: EngineSpec, model: Architecture) -> Backend:
        rotations = rotation_table(model.rope, model.head_dim, spec.max_context_tokens)
        if not spec.gpus:
            return CpuBackend(
                self._network, TorchOps(model, self.memory, self.weights.kv_scales, rotations)
            )
        # CPU builds of torch come without Triton.
        from worker.engines.builtin.cuda.backend import CudaBackend

        return CudaBackend(spec, model, self._network, self.memory, rotations.to(self._device))

    def _warm_up(self, spec: EngineSpec) -> None:
        """Run every kernel. On a GPU, also load cuBLAS's code for steps of each magnitude."""
        sampling = Sampling(temperature=1, top_p=0.9, top_k=2)

        def chunk(tokens: int) -> Chunk:
            # Nothing is cached yet, so every position may overwrite block 0.
            return Chunk([0] * tokens, 0, [0] * -(-tokens // spec.block_tokens), sampling, [0])

        tokens = min(spec.batching.step_tokens, spec.max_context_tokens)
        sequences = min(spec.batching.step_tokens, spec.batching.max_sequences)
        if not spec.gpus:
            tokens, sequences = min(tokens, 2), 1
        for halvings in range(tokens.bit_length()):
            self.run([chunk(tokens >> halvings)])
        for halvings in range(sequences.bit_length()):
            self.run([chunk(1)] * (sequences >> halvings))
        # Biased and shaped logits are float32, for which the kernels are compiled anew.
        for bias in ({}, {0: 1.0}):
            options = Sampling(
                temperature=1, min_p=0.1, presence_penalty=1, logit_bias=bias, top_logprobs=1
            )
            history = TokenHistory(WorkOrder(prompt_tokens=1, sampling=options), [0, 0, 0])
            self.run([Chunk([0], 2, [0] * 3, options, [0], history)])


def _download(tokens: Tensor) -> Callable[[], list[int]]:
    """Queue a copy to the host. What it returns waits for that, and for all queued before it."""
    copy = tokens.to("cpu", non_blocking=True)
    done = torch.cuda.current_stream().record_event() if tokens.is_cuda else None

    def wait() -> list[int]:
        if done is not None:
            done.synchronize()  # Without the GIL.
        return copy.tolist()

    return wait


def _host_pool(spec: EngineSpec, pool: KvPool) -> HostPool | None:
    if not spec.pool.host_kv_cache_gib:
        return None
    if not (blocks := spec.pool.host_kv_bytes // pool.block_bytes):
        raise SetupError(f"host_kv_cache_gib is less than one block of {pool.block_bytes} bytes")
    try:
        if spec.pool.host_kv_bytes > psutil.virtual_memory().available:
            raise MemoryError(f"{psutil.virtual_memory().available / GIB:.1f} GiB is available")
        return HostPool(pool, blocks)
    except MemoryError as error:
        raise SetupError(f"host_kv_cache_gib is more than this node can spare: {error}") from None


def _device(spec: EngineSpec, precision: Precision) -> torch.device:
    if not spec.gpus:
        return torch.device("cpu")
    if spec.gpus > 1:
        raise SetupError(f"the builtin engine uses at most one GPU per worker, not {spec.gpus:g}")
    if not torch.cuda.is_available():
        raise SetupError(
            f"the worker was given a GPU, but torch {torch.__version__} finds none: "
            "install a CUDA build of torch, or set gpus_per_worker to 0"
        )
    precision.check_gpu(torch.cuda.get_device_capability())
    return torch.device("cuda", 0)


def _pool_blocks(spec: EngineSpec, footprint: Footprint) -> int:
    if not spec.gpus:
        return footprint.pool_blocks(psutil.virtual_memory().total)
    torch.cuda.empty_cache()
    # The share is of the whole card, so workers that start together need not agree on an order.
    share_bytes = int(spec.gpus * torch.cuda.mem_get_info()[1])
    usable_bytes = wait_for_share(footprint, share_bytes, lambda: torch.cuda.mem_get_info()[0])
    return footprint.pool_blocks(usable_bytes)
