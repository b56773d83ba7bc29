"""The arguments of `LLM` on each release line: a subset of the real ones, with their defaults."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, InstanceOf, model_validator


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class KvCache(Strict):
    enable_block_reuse: bool = True
    enable_partial_reuse: bool = True
    tokens_per_block: int = 32
    max_tokens: int | None = None
    free_gpu_memory_fraction: float = 0.9
    host_cache_size: int | None = None
    max_attention_window: list[int] | None = None
    event_buffer_max_size: int = 0
    dtype: Literal["auto", "fp8", "nvfp4"] = "auto"


class KvCache13(KvCache):
    use_kv_cache_manager_v2: bool = True


class Scheduler13(Strict):
    waiting_queue_policy: Literal["fcfs", "priority"] = "fcfs"


class Transceiver12(Strict):
    backend: Literal["DEFAULT", "UCX", "NIXL", "MPI"] | None = None
    max_tokens_in_buffer: int | None = None
    kv_transfer_timeout_ms: int | None = None


class Transceiver13(Transceiver12):
    kv_transfer_timeout_ms: int | None = 60_000
    transceiver_runtime: Literal["auto", "CPP", "PYTHON"] = "PYTHON"
    kv_cache_bounce_size_mb: int = 0


class CudaGraph(Strict):
    batch_sizes: list[int] | None = None
    max_batch_size: int = 0
    enable_padding: bool = False


class Lora(Strict):
    lora_dir: list[str] = []
    lora_target_modules: list[str] = []
    trtllm_modules_to_hf_modules: dict[str, str] = {}
    max_lora_rank: int = 64
    max_loras: int | None = None
    max_cpu_loras: int | None = None


class Decoding(Strict):
    max_draft_len: int | None = None


class Draft12(Decoding):
    speculative_model_dir: str


class Eagle12(Draft12):
    eagle3_one_model: bool = True


class NGram12(Decoding):
    max_matching_ngram_size: int = 0
    is_public_pool: bool = True

    @model_validator(mode="after")
    def _needs_sizes(self) -> Self:
        assert self.max_draft_len
        assert self.max_matching_ngram_size
        return self


class Mtp12(Decoding):
    num_nextn_predict_layers: int = 1

    @model_validator(mode="after")
    def _overrides_length(self) -> Self:
        self.max_draft_len = self.num_nextn_predict_layers
        return self


class Decoding13(Decoding):
    speculative_model: str | None = None
    # `allow_advanced_sampling` does nothing on this line, and its removal is announced.
    advanced_sampling_mode: str = "full"
    enable_penalty: bool = False


class NGram13(Decoding13):
    max_matching_ngram_size: int = 2
    is_public_pool: bool = True


class Mtp13(Decoding13):
    num_nextn_predict_layers: int | None = None


SPECULATION_12 = {
    "NGramDecodingConfig": NGram12,
    "EagleDecodingConfig": Eagle12,
    "MTPDecodingConfig": Mtp12,
    "DraftTargetDecodingConfig": Draft12,
}
SPECULATION_13 = {
    "NGramDecodingConfig": NGram13,
    "EagleDecodingConfig": Decoding13,
    "Eagle3DecodingConfig": Decoding13,
    "MTPDecodingConfig": Mtp13,
    "DraftTargetDecodingConfig": Decoding13,
}


class BuiltArgs(Strict):
    model: str
    tokenizer: str | None = None
    dtype: str = "auto"
    trust_remote_code: bool = False
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    moe_expert_parallel_size: int | None = None
    moe_tensor_parallel_size: int | None = None
    enable_attention_dp: bool = False
    max_batch_size: int = 2048
    max_num_tokens: int = 8192
    max_input_len: int = 1024
    max_seq_len: int | None = None
    enable_chunked_prefill: bool = False
    guided_decoding_backend: Literal["xgrammar", "llguidance"] | None = None
    kv_cache_config: KvCache = KvCache()
    cache_transceiver_config: Transceiver12 | None = None
    lora_config: Lora | None = None
    # On 1.2 a mapping is accepted, but becomes whichever class its keys first fit.
    speculative_config: InstanceOf[Decoding] | None = None


class TorchArgs(BuiltArgs):
    load_format: Literal["auto", "dummy"] = "auto"
    disable_overlap_scheduler: bool = False
    enable_iter_perf_stats: bool = False
    cuda_graph_config: CudaGraph | None = CudaGraph()
    moe_config: dict[str, Any] = {}


class Args12(TorchArgs):
    sampler_type: Literal["auto", "TorchSampler", "TRTLLMSampler"] = "auto"


class Args13(TorchArgs):
    kv_cache_config: KvCache13 = KvCache13()
    cache_transceiver_config: Transceiver13 | None = None
    scheduler_config: Scheduler13 = Scheduler13()
