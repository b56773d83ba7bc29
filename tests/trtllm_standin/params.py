"""What a request is made of on each release line."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any


class RequestError(RuntimeError):
    pass


class EngineDeadError(RuntimeError):
    pass


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None


@dataclass(slots=True)
class LoRARequest:
    lora_name: str
    lora_int_id: int
    lora_path: str = ""


@dataclass(slots=True, kw_only=True)
class SchedulingParams:
    attention_dp_rank: int | None = None
    attention_dp_relax: bool = True


@dataclass(slots=True, kw_only=True)
class GuidedDecodingParams:
    json: str | dict | None = None
    regex: str | None = None
    grammar: str | None = None
    json_object: bool = False


@dataclass(slots=True, kw_only=True)
class SamplingParams12:
    end_id: int | None = None
    max_tokens: int = 32
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    embedding_bias: Any = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    temperature: float | None = None
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int | None = None
    logprobs: int | None = None
    return_perf_metrics: bool = False
    guided_decoding: GuidedDecodingParams | None = None
    detokenize: bool = True

    def __post_init__(self) -> None:
        if not 0 <= (self.top_p or 0) <= 1 or (self.top_k or 0) < 0 or (self.temperature or 0) < 0:
            raise ValueError("top_p, top_k or temperature is out of range")
        if (self.logprobs or 0) > 20:
            raise ValueError("logprobs must be 20 or less")

    @staticmethod
    def params_imply_greedy_decoding(*, temperature, top_p, top_k) -> bool:
        unset = (temperature, top_p, top_k) == (None,) * 3
        return unset or 0 in (temperature, top_p) or top_k == 1


@dataclass(slots=True, kw_only=True)
class SamplingParams13(SamplingParams12):
    logprobs_mode: str = "raw"

    @staticmethod
    def params_imply_greedy_decoding(*, min_p=None, **others) -> bool:
        return min_p == 1 or SamplingParams12.params_imply_greedy_decoding(**others)


class DisaggScheduleStyle(IntEnum):
    CONTEXT_FIRST = 0
    GENERATION_FIRST = 1


@dataclass(slots=True, kw_only=True)
class Disaggregated12:
    request_type: str | None = None
    first_gen_tokens: list[int] | None = None
    ctx_request_id: int | None = None
    opaque_state: bytes | None = None
    draft_tokens: list[int] | None = None
    multimodal_embedding_handles: list | None = None
    multimodal_hashes: list | None = None


@dataclass(slots=True, kw_only=True)
class Disaggregated13(Disaggregated12):
    disagg_request_id: int | None = None
    ctx_dp_rank: int | None = None
    ctx_info_endpoint: str | None = None
    schedule_style: DisaggScheduleStyle | None = None
    first_gen_log_probs: list | None = None
    first_gen_logits: list | None = None
    ctx_usage: dict | None = None
