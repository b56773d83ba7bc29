"""Estimates a profile from a model's shape and a GPU's data sheet.

A step is a sequence of kernels. Each takes a fixed time to start, plus the time of its memory
traffic or of its arithmetic at a fraction of the data sheet's rate.
"""

from dataclasses import dataclass
from functools import cached_property

from cluster.tools.plan.data_sheets import DataSheet
from protocol.errors import SetupError
from protocol.step_costs import touched_share
from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.sizing import GIB, Footprint, Precision
from worker.engines.registry import AUTO, engine_definition
from worker.engines.sim.profile import Profile
from worker.settings import EngineSpec

# Fitted by least squares to steps of the builtin engine on an H100, with the Llama-3.1-8B shape:
# the shipped profile in bfloat16, and the `fp8_steps` benchmark.
_MEMORY_EFFICIENCY = 0.85
_MATRIX_EFFICIENCY = 0.685
_ATTENTION_EFFICIENCY = 0.44
_MATRIX_KERNEL_S = 2.8e-6
_SMALL_KERNEL_S = 1.6e-6
# A product that needs as long for its weights as for its arithmetic does not overlap them fully.
# Its time is this norm of the two.
_OVERLAP_NORM = 2.45
# A step with a short prompt takes this much longer than a decode step of as many tokens. The
# difference shrinks as the step grows, and is gone at so many tokens.
_PROMPT_LAUNCH_MS, _LAUNCH_HIDDEN_TOKENS = 1.5, 512

# Assumed and not fitted: grouped kernels gather their rows, and multiply more slowly than cuBLAS.
_EXPERT_EFFICIENCY = _MATRIX_EFFICIENCY * 2 / 3
_EXPERT_TILE_ROWS = 128

# Assumed and not measured: what an all-reduce gets of a link's rate, and its least time.
_LINK_EFFICIENCY = 0.7
_NVLINK_ALL_REDUCE_S = 10e-6
_PCIE_ALL_REDUCE_S = 25e-6

_ACTIVATION_BYTES = 2
_DECODE_STREAMS = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512, 1024)
_PREFILL_TOKENS = (2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096, 8192)
# How many tokens a step with a prompt is taken to draw, at most.
_DRAWS_BESIDE_A_PROMPT = 64


@dataclass(frozen=True)
class WorkerEstimate:
    """One worker of `spec` on `spec.pool.tensor_parallel` GPUs of one kind."""

    spec: EngineSpec
    model: Architecture
    gpu: DataSheet

    def check_settings(self) -> None:
        """Raises SetupError for what cannot be estimated on any GPU."""
        pool = self.spec.pool
        for setting, is_set in (
            ("dtype: float32", self._precision.dtype == "float32"),
            ("kv_dtype: nvfp4", pool.kv_dtype == "nvfp4"),
            ("pipeline_parallel", pool.pipeline_parallel > 1),
        ):
            if is_set:
                raise SetupError(f"step times cannot be estimated with {setting}")

    def profile(self, model_name: str) -> Profile:
        """Raises SetupError, with the reason, if such a worker cannot run."""
        self._check_gpu()
        weights = "FP8" if self._precision.fp8_linears else self._precision.dtype
        attention_flops = 4 * self.model.layers * self.model.query_size / self._degree
        attention_s = attention_flops / (self.gpu.bf16_tflops * 1e12 * _ATTENTION_EFFICIENCY)
        # `auto` may choose an engine that reads each stream's whole context.
        engine = self.spec.name
        shares_prefixes = engine != AUTO and engine_definition(engine).shares_prefixes(self.spec)
        return Profile(
            format=2 if self.model.experts or shares_prefixes else 1,
            model=model_name,
            gpu=self.gpu.name,
            engine=f"weights in {weights}, KV in {self._precision.kv_dtype}",
            source="estimate",
            gpus_per_worker=self._degree,
            max_context_tokens=self.spec.max_context_tokens,
            kv_cache_tokens=self._kv_cache_tokens(),
            kv_bytes_per_token=self._kv_bytes_per_token,
            decode_ms=[(rows, self._step_ms(rows, rows)) for rows in _DECODE_STREAMS],
            prefill_ms=[(rows, self._prompt_step_ms(rows)) for rows in _PREFILL_TOKENS],
            context_token_ns=round(self._memory_s(self._kv_bytes_per_gpu_token) * 1e9, 3),
            attention_ns=round(attention_s * 1e9, 4),
            expert_fraction=self.model.expert_fraction,
            shares_prefixes=shares_prefixes,
        )

    @property
    def _degree(self) -> int:
        return self.spec.pool.tensor_parallel

    @cached_property
    def _precision(self) -> Precision:
        return Precision.of(self.spec, self.model)

    @cached_property
    def _footprint(self) -> Footprint:
        return Footprint.of(self.spec, self.model)

    @property
    def _kv_bytes_per_token(self) -> int:
        return self._footprint.block_bytes // self.spec.block_tokens

    @property
    def _kv_bytes_per_gpu_token(self) -> float:
        """With more GPUs than KV heads, several GPUs each hold a copy of the same head."""
        return self._kv_bytes_per_token / min(self._degree, self.model.kv_heads)

    def _check_gpu(self) -> None:
        precision, degree = self._precision, self._degree
        if (precision.fp8_linears or precision.kv_dtype == "fp8") and not self.gpu.fp8_tflops:
            raise SetupError(f"the {self.gpu.name} has no FP8 arithmetic")
        kv_heads = self.model.kv_heads
        if self.model.heads % degree or max(kv_heads, degree) % min(kv_heads, degree):
            raise SetupError(
                f"the model's {self.model.heads} attention heads and {kv_heads} KV heads cannot "
                f"be divided among {degree} GPUs"
            )

    def _kv_cache_tokens(self) -> int:
        footprint, pool = self._footprint, self.spec.pool
        memory_bytes = self.gpu.memory_gib * GIB * footprint.utilization
        # Every GPU is charged the activations of a whole model, which errs on the safe side.
        taken_bytes = footprint.weight_bytes / self._degree + footprint.working_bytes
        tokens = int((memory_bytes - taken_bytes) / self._kv_bytes_per_gpu_token)
        least_tokens = footprint.least_blocks * self.spec.block_tokens
        if tokens < least_tokens:
            raise SetupError(
                f"each GPU has {memory_bytes / GIB:.1f} GiB, but needs "
                f"{footprint.weight_bytes / self._degree / GIB:.1f} GiB for weights, "
                f"{footprint.working_bytes / GIB:.1f} GiB for activations and "
                f"{least_tokens * self._kv_bytes_per_gpu_token / GIB:.1f} GiB for the KV of "
                f"{least_tokens:,} tokens"
            )
        return pool.kv_cache_tokens or tokens - tokens % self.spec.block_tokens

    def _prompt_step_ms(self, rows: int) -> float:
        launch_ms = _PROMPT_LAUNCH_MS * max(0, 1 - rows / _LAUNCH_HIDDEN_TOKENS)
        return round(self._step_ms(rows, min(rows, _DRAWS_BESIDE_A_PROMPT)) + launch_ms, 3)

    def _step_ms(self, rows: int, draws: int) -> float:
        """Without attention, whose cost the profile gives separately."""
        model, fp8 = self.model, self._precision.fp8_linears
        layer_s = sum(
            self._linear_s(sum(outputs.values()) * inputs, rows, fp8)
            for outputs, inputs in model.linears.values()
        )
        layer_s += self._experts_s(rows) + self._small_kernels_s(rows)
        layer_s += 2 * self._all_reduce_s(rows * model.hidden_size * _ACTIVATION_BYTES)
        head_s = self._linear_s(model.vocab_size * model.hidden_size, draws, fp8=False)
        return round((model.layers * layer_s + head_s) * 1e3, 3)

    def _linear_s(self, parameters: int, rows: int, fp8: bool) -> float:
        return self._product_s(parameters, parameters * rows, fp8, _MATRIX_EFFICIENCY)

    def _experts_s(self, rows: int) -> float:
        """Only the experts that the step touches are read. Tokens are taken to choose evenly."""
        if (experts := self.model.experts) is None:
            return 0
        touched = experts.count * touched_share(self.model.expert_fraction, rows)
        pairs = rows * experts.per_token
        # Each expert's last tile is half empty on average. Experts with few rows get small tiles.
        padded_pairs = pairs + min(pairs, touched * _EXPERT_TILE_ROWS / 2)
        parameters = self.model.expert_parameters_per_layer / experts.count
        return _MATRIX_KERNEL_S + self._product_s(
            touched * parameters,
            padded_pairs * parameters,
            self._precision.fp8_linears,
            _EXPERT_EFFICIENCY,
        )

    def _product_s(
        self, parameters: float, multiplications: float, fp8: bool, efficiency: float
    ) -> float:
        tflops = (fp8 and self.gpu.fp8_tflops) or self.gpu.bf16_tflops
        reading_s = self._memory_s(parameters * (1 if fp8 else 2))
        arithmetic_s = 2 * multiplications / (tflops * 1e12 * efficiency)
        both_s: float = (reading_s**_OVERLAP_NORM + arithmetic_s**_OVERLAP_NORM) ** (
            1 / _OVERLAP_NORM
        )
        return _MATRIX_KERNEL_S + both_s / self._degree

    def _small_kernels_s(self, rows: int) -> float:
        """A layer's norms, rotation, activation, routing and quantising, which only move memory."""
        model, fp8 = self.model, self._precision.fp8_linears
        # Two norms, the rotation, attention and its merge, and the activation.
        kernels = 6 + fp8
        # Each norm reads and writes the update and the residual. Every GPU does all of that.
        whole_values = 8 * model.hidden_size
        divided_values = 2 * model.qkv_size
        if experts := model.experts:
            # The router's scores and its choice. The experts' kernel has the activation in it.
            kernels += 1 + fp8
            whole_values += 2 * (1 + experts.per_token) * model.hidden_size
            divided_values += 2 * experts.per_token * model.intermediate_size
        else:
            divided_values += 3 * model.intermediate_size
        row_bytes = (whole_values + divided_values / self._degree) * _ACTIVATION_BYTES
        return kernels * _SMALL_KERNEL_S + self._memory_s(rows * row_bytes)

    def _all_reduce_s(self, size_bytes: int) -> float:
        if self._degree == 1:
            return 0
        link_gb_per_s = self.gpu.nvlink_gb_per_s or self.gpu.pcie_gb_per_s
        # In a ring, each GPU sends all but its own share twice: once to add, and once to gather.
        sent_bytes = 2 * size_bytes * (self._degree - 1) / self._degree
        least_s = _NVLINK_ALL_REDUCE_S if self.gpu.nvlink_gb_per_s else _PCIE_ALL_REDUCE_S
        return least_s + sent_bytes / (link_gb_per_s * 1e9 * _LINK_EFFICIENCY)

    def _memory_s(self, size_bytes: float) -> float:
        return size_bytes / (self.gpu.memory_gb_per_s * 1e9 * _MEMORY_EFFICIENCY)
