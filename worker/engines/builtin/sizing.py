"""How much memory a worker needs and how large its KV pool is. Free of torch."""

from dataclasses import dataclass
from typing import Self

from protocol.errors import SetupError
from worker.engines.builtin.adapter_shapes import AdapterSet
from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.refusals import unsupported
from worker.engines.draft_files import draft_spec
from worker.engines.registry import engine_names
from worker.settings import EngineSpec

GIB = 2**30
# How many of a prompt's tokens are given log probabilities at once.
SLICE_ROWS = 128
_VALUE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1}
# The CUDA context, library workspaces and graphs; on the CPU, the interpreter with torch loaded.
_GPU_RUNTIME_BYTES = 2 * GIB
_CPU_RUNTIME_BYTES = GIB // 2
# Host memory is shared with everything else, so the default pool there is modest.
_CPU_POOL_CONTEXTS = 4
_CPU_POOL_BYTES = GIB
# cuBLAS's FP8 kernels and the experts' kernels need a matrix's sides to be multiples of this.
_ALIGNMENT = 16
_ADA = (8, 9)


@dataclass(frozen=True)
class Precision:
    # Of all that is not in FP8.
    dtype: str
    kv_dtype: str
    fp8_linears: bool
    # Whether every linear layer is quantised as it is loaded. A checkpoint in FP8 may have kept
    # some in a wider dtype.
    to_fp8: bool

    @classmethod
    def of(cls, spec: EngineSpec, model: Architecture) -> Self:
        dtype = spec.dtype if spec.dtype != "auto" else model.gpu_dtype if spec.gpus else "float32"
        fp8_kv = spec.pool.kv_dtype == "fp8" or model.fp8.kv
        fp8_linears = spec.quantization == "fp8" or model.fp8.linears
        if spec.gpus and fp8_linears:
            _check_alignment(
                "FP8", model, "hidden_size", "intermediate_size", "query_size", "qkv_size"
            )
        if spec.gpus and model.experts:
            _check_alignment("experts", model, "hidden_size", "intermediate_size")
        to_fp8 = spec.quantization == "fp8" or (fp8_linears and spec.weights == "random")
        return cls(dtype, "fp8" if fp8_kv else dtype, fp8_linears, to_fp8)

    def check_gpu(self, compute_capability: tuple[int, int]) -> None:
        if (self.fp8_linears or self.kv_dtype == "fp8") and compute_capability < _ADA:
            raise unsupported(
                "FP8 on a GPU of compute capability {}.{}".format(*compute_capability),
                "FP8 on Ada (8.9) and newer GPUs",
            )


@dataclass(frozen=True)
class Footprint:
    """One worker's memory, by what it holds."""

    weight_bytes: int
    working_bytes: int
    block_bytes: int
    least_blocks: int
    # Whether the pool also takes whatever memory is left.
    pool_grows: bool
    # The fraction of the memory on offer that the worker may fill.
    utilization: float = 1

    @classmethod
    def of(cls, spec: EngineSpec, architecture: Architecture) -> Self:
        """Includes the pool's adapters and its draft model, whose KV adds to each block's size."""
        weight_bytes, working_bytes, block_bytes = _model_bytes(spec, architecture)
        if (draft := draft_spec(spec)) is not None:
            more = _model_bytes(draft, Architecture.read(draft.model.folder()))
            weight_bytes, working_bytes = weight_bytes + more[0], working_bytes + more[1]
            block_bytes += more[2]
        context_blocks = -(-spec.max_context_tokens // spec.block_tokens)
        if spec.pool.kv_cache_tokens:
            blocks = -(-spec.pool.kv_cache_tokens // spec.block_tokens)
        elif spec.gpus:
            blocks = context_blocks
        else:
            blocks = max(
                1, min(_CPU_POOL_CONTEXTS * context_blocks, _CPU_POOL_BYTES // block_bytes)
            )
        return cls(
            weight_bytes=weight_bytes,
            working_bytes=working_bytes + (_GPU_RUNTIME_BYTES if spec.gpus else _CPU_RUNTIME_BYTES),
            block_bytes=block_bytes,
            least_blocks=blocks,
            pool_grows=bool(spec.gpus) and not spec.pool.kv_cache_tokens,
            utilization=spec.pool.gpu_memory_utilization or 1,
        )

    @property
    def least_bytes(self) -> int:
        return self.weight_bytes + self.working_bytes + self.least_blocks * self.block_bytes

    def pool_blocks(self, memory_bytes: int) -> int:
        """The pool's size for a worker that may use `memory_bytes` in all."""
        memory_bytes = int(memory_bytes * self.utilization)
        if memory_bytes < self.least_bytes:
            raise SetupError(self._shortfall(memory_bytes))
        spare_blocks = (memory_bytes - self.least_bytes) // self.block_bytes
        return self.least_blocks + (spare_blocks if self.pool_grows else 0)

    def _shortfall(self, memory_bytes: int) -> str:
        if self.weight_bytes >= memory_bytes:
            others = engine_names(lambda each: each.spans_gpus)
            remedy = f"use a smaller model or dtype, or several GPUs with engine: {others}"
        elif self.weight_bytes + self.working_bytes >= memory_bytes:
            remedy = "lower step_tokens and max_sequences, use a smaller model"
        elif self.pool_grows:
            remedy = "lower max_context_tokens"
        else:
            remedy = "set a lower kv_cache_tokens"
        return (
            f"a worker needs {self.least_bytes / GIB:.2f} GiB of memory "
            f"(weights {self.weight_bytes / GIB:.2f}, "
            f"KV cache {self.least_blocks * self.block_bytes / GIB:.2f}, "
            f"activations and runtime {self.working_bytes / GIB:.2f}) "
            f"but has {memory_bytes / GIB:.2f} GiB: "
            f"{remedy}, or give each worker more memory"
        )


def check_fit(spec: EngineSpec, memory_bytes: int) -> int:
    """The least bytes that one worker needs. Raises SetupError if that exceeds `memory_bytes`."""
    footprint = Footprint.of(spec, Architecture.read(spec.model.folder()))
    footprint.pool_blocks(memory_bytes)
    return footprint.least_bytes


def _check_alignment(feature: str, model: Architecture, *sides: str) -> None:
    for side in sides:
        if (size := getattr(model, side)) % _ALIGNMENT:
            # Families differ in which key of config.json gives an expert's width.
            name = "expert width" if model.experts and side == "intermediate_size" else side
            raise unsupported(
                f"{feature} on a GPU for a model whose {name} is {size}",
                f"sizes that are multiples of {_ALIGNMENT}",
            )


def _model_bytes(spec: EngineSpec, model: Architecture) -> tuple[int, int, int]:
    """The bytes of the model's weights, of its activations, and of one KV block."""
    precision = Precision.of(spec, model)
    value_bytes = _VALUE_BYTES[precision.dtype]
    parameters = model.parameter_count + AdapterSet.read(spec, model).parameter_count(model)
    if model.tied_embeddings and not spec.gpus and precision.dtype == "float32":
        # The head has its own packed copy.
        parameters += model.vocab_size * model.hidden_size
    weight_bytes = parameters * value_bytes
    # A CPU only emulates FP8 matmuls.
    if precision.fp8_linears and spec.gpus:
        every = model.linear_parameter_count + model.layers * model.expert_parameters_per_layer
        quantized = every if precision.to_fp8 else model.stored_fp8_parameter_count
        weight_bytes += _expert_scale_bytes(model) - quantized * (value_bytes - 1)
    block_bytes = spec.block_tokens * model.kv_values_per_token * _VALUE_BYTES[precision.kv_dtype]
    working_bytes = _working_bytes(spec, model, value_bytes)
    if precision.fp8_linears and (spec.pool.adapters or spec.pool.enable_lora):
        # Before an adapter's part is added, the widest output is scaled, in two 32-bit copies.
        working_bytes += spec.batching.step_tokens * 2 * model.intermediate_size * 2 * 4
    # While a layer's experts are being packed, they are in memory twice. A GPU has that memory
    # back before the first step.
    packing_bytes = model.expert_parameters_per_layer * value_bytes
    working_bytes = (
        max(working_bytes, packing_bytes) if spec.gpus else working_bytes + packing_bytes
    )
    return weight_bytes, working_bytes, block_bytes


def _expert_scale_bytes(model: Architecture) -> int:
    """With a scale for each channel. Those of blocks take less."""
    experts = model.layers * model.experts.count if model.experts else 0
    return experts * (2 * model.intermediate_size + model.hidden_size) * 4


def _working_bytes(spec: EngineSpec, architecture: Architecture, value_bytes: int) -> int:
    row_values = (
        4 * architecture.hidden_size
        + architecture.qkv_size
        + architecture.query_size
        + 3 * architecture.intermediate_size
    )
    if (experts := architecture.experts) and spec.gpus:
        # Each of a row's experts has its own activation, with a copy in FP8, and its own output.
        # The last layer's outputs are still alive, and so are the scores and lists, in 32 bits.
        pair_values = 2 * experts.intermediate_size + 2 * architecture.hidden_size
        row_values += experts.per_token * pair_values + 4 * experts.count
    elif experts:
        # Experts run one at a time, and one of them may get every row. Its input, its output and
        # the sum are kept beside the router's scores and the sorted choices.
        row_values += 6 * architecture.hidden_size + 3 * experts.count + 16 * experts.per_token
    step_values = (
        spec.batching.step_tokens * row_values
        + spec.batching.max_sequences * architecture.vocab_size
    )
    # In 32 bits: the penalties' counts, the biased and the shaped logits, the masks of grammars and
    # min_p at under half a copy, and one slice of a prompt's logits.
    option_rows = 7 * spec.batching.max_sequences // 2 + SLICE_ROWS
    option_bytes = option_rows * architecture.vocab_size * 4
    rope_bytes = spec.max_context_tokens * architecture.head_dim * 4
    # Twice a step's tensors, as an allocator that has seen many shapes holds more than is live.
    return 2 * step_values * value_bytes + option_bytes + rope_bytes
