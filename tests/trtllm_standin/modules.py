"""Gives a variant's package the submodules and names of its release line, and no others."""

import sys
from types import ModuleType

from tests.trtllm_standin import configs, llm, params, ranks


def publish(package: str, *, newer: bool) -> None:
    print("[TensorRT-LLM] TensorRT LLM version")
    ranks.initialise_mpi()
    api = {
        "LLM": llm.Llm13 if newer else llm.Llm12,
        "RequestError": params.RequestError,
        "LoRARequest": params.LoRARequest,
        "GuidedDecodingParams": params.GuidedDecodingParams,
        "SamplingParams": params.SamplingParams13 if newer else params.SamplingParams12,
        "DisaggregatedParams": params.Disaggregated13 if newer else params.Disaggregated12,
        "CacheTransceiverConfig": configs.Transceiver13 if newer else configs.Transceiver12,
        **(configs.SPECULATION_13 if newer else configs.SPECULATION_12),
    }
    modules = {"llmapi": api, "executor": {}, "executor.result": {"Logprob": params.Logprob}}
    modules["scheduling_params"] = {"SchedulingParams": params.SchedulingParams}
    if newer:
        api["DisaggScheduleStyle"] = params.DisaggScheduleStyle
    else:
        modules["_tensorrt_engine"] = {"LLM": llm.BuiltLlm}
    for name, members in modules.items():
        module = sys.modules[f"{package}.{name}"] = ModuleType(f"{package}.{name}")
        vars(module).update(members)
