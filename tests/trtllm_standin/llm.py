"""The `LLM` class of each release line."""

import itertools
import json
from collections import deque
from pathlib import Path
from typing import Any, ClassVar

from tests.trtllm_standin import configs, params, ranks
from tests.trtllm_standin.executor import Executor, Request
from tests.trtllm_standin.guides import Guides
from tests.trtllm_standin.result import RequestOutput, running_loop


class Llm12:
    _ARGS: ClassVar[Any] = configs.Args12
    _NEWER = False

    def __init__(self, model: str, **kwargs: Any) -> None:
        assert running_loop() is None, "loading would block the event loop"
        self.args = self._ARGS(model=model, **kwargs)
        config = json.loads((Path(model) / "config.json").read_text())
        built = "build_config" in config
        if built != isinstance(self, BuiltLlm):
            raise ValueError(f"{type(self).__name__} cannot load this folder")
        self._vocab_size = config.get("pretrained_config", config)["vocab_size"]
        self._ids = itertools.count(1)
        self._ranks = ranks.spawn(self.args.tensor_parallel_size * self.args.pipeline_parallel_size)
        try:
            self._start_rank(config, Path(self.args.tokenizer or model), built)
        except Exception as error:
            raise RuntimeError("Executor worker returned error") from error

    def _start_rank(self, config: dict, tokenizer: Path, built: bool) -> None:
        args, kv = self.args, self.args.kv_cache_config
        if (architectures := config.get("architectures")) == ["UnknownForCausalLM"]:
            raise ValueError(f"Unknown architecture for AutoModelForCausalLM: {architectures[0]}")
        self._is_hybrid = "hybrid_override_pattern" in config
        if self._is_hybrid:
            # The newer line has a default for each model, over which an explicit value wins.
            if self._NEWER and "enable_block_reuse" not in kv.model_fields_set:
                kv.enable_block_reuse = False
            assert not kv.enable_block_reuse, "mamba hybrid cache requires block reuse disabled"
        if "kv_lora_rank" in config:
            kv.tokens_per_block = 64  # FlashMLA
        if self._NEWER and kv.host_cache_size is None:
            kv.host_cache_size = 55 << 30  # as much as the GPU's pool, whatever the pod's limit
        guides = Guides(args.guided_decoding_backend, tokenizer, config)
        self._executor = Executor(args, guides, newer=self._NEWER, built=built)

    def generate_async(
        self,
        inputs: list[int],
        sampling_params: Any = None,
        lora_request: params.LoRARequest | None = None,
        *,
        streaming: bool = False,
        disaggregated_params: Any = None,
        scheduling_params: params.SchedulingParams | None = None,
        cache_salt: str | None = None,
    ) -> RequestOutput:
        return self._submit(
            inputs,
            sampling_params,
            lora_request,
            streaming,
            disaggregated_params,
            scheduling_params,
            cache_salt,
        )

    def _submit(
        self,
        inputs: list[int],
        sampling_params: Any = None,
        lora_request: params.LoRARequest | None = None,
        streaming: bool = False,
        disaggregated_params: Any = None,
        scheduling_params: params.SchedulingParams | None = None,
        cache_salt: str | None = None,
        priority: float = 0.5,
    ) -> RequestOutput:
        executor = self._executor
        if executor is None:
            raise RuntimeError("LLM is shutting down")
        if not executor._error_queue.empty():
            raise params.EngineDeadError("a rank has died")
        self._check(inputs, sampling_params, cache_salt)
        if lora_request and (Path(lora_request.lora_path) / "corrupt").exists():
            raise params.RequestError("the adapter's weights cannot be read")
        request_id = next(self._ids)
        rank = request_id % len(executor.caches)
        if scheduling_params and not scheduling_params.attention_dp_relax:
            rank = scheduling_params.attention_dp_rank
        # Without a lora_config the adapter is ignored, as it is inside a CUDA graph on 1.2.
        in_graph = not self._NEWER and getattr(self.args, "cuda_graph_config", None)
        applied = lora_request and self.args.lora_config and not in_graph
        lora_id = lora_request.lora_int_id if applied else 0
        request = Request(
            request_id,
            list(inputs),
            len(inputs),
            sampling_params,
            streaming,
            disaggregated_params,
            lora_id,
            scope=f"{lora_id} {cache_salt}",
            rank=rank,
            priority=priority,
        )
        room = (self.args.max_seq_len or 1 << 20) - len(inputs)
        sampling_params.max_tokens = min(sampling_params.max_tokens, room)
        if request.is_a("context_only"):
            sampling_params.max_tokens = 1
            if not self._NEWER and not getattr(self.args, "disable_overlap_scheduler", True):
                executor.crash(ValueError("no context-only requests with the overlap scheduler"))
        if disaggregated_params is not None:
            transceiver = self.args.cache_transceiver_config
            assert transceiver.backend, "kv_cache_transceiver is disabled"
            if getattr(transceiver, "transceiver_runtime", "CPP") == "CPP":
                if len(inputs) > (transceiver.max_tokens_in_buffer or len(inputs)):
                    executor.misuses.append("a prompt overflowed the transfer buffer")
                if len(executor.caches) == 1 and self.args.tensor_parallel_size.bit_count() > 1:
                    executor.misuses.append("split KV among ranks that are no power of two")
            if self._is_hybrid and not self._NEWER:
                executor.misuses.append("transferred KV without its recurrent state")
        request.result = RequestOutput(
            lambda: executor.abort(request), executor.wants_logprobs(sampling_params)
        )
        executor.enqueue(request)
        return request.result

    def get_kv_cache_events(self, timeout: float | None = 2) -> list[dict]:
        return self._drain("events", [each.events for each in self._executor.caches], timeout)

    def get_stats(self, timeout: float | None = 2) -> list[dict]:
        return self._drain("stats", [self._executor.stats], timeout)

    def shutdown(self) -> None:
        assert running_loop() is None, "shutting down would block the event loop"
        if self._executor is not None:
            self._executor.shutdown()
            self._executor = None
            if self._ranks is not None:
                self._ranks.shutdown()

    def _check(self, inputs: list[int], sampling: Any, cache_salt: str | None) -> None:
        if not isinstance(inputs, list) or not isinstance(sampling, params.SamplingParams12):
            raise TypeError("inputs must be a list, and sampling_params a SamplingParams")
        if sampling.end_id is None:
            raise ValueError("the stand-in has no tokeniser to take end_id from")
        if not self.args.enable_chunked_prefill and len(inputs) > self.args.max_num_tokens:
            raise ValueError("the prompt is longer than max_num_tokens")
        if self._NEWER and len((cache_salt or "").encode()) > 256:
            raise ValueError("cache_salt is longer than 256 bytes")
        bias = sampling.embedding_bias
        assert bias is None or bias.shape == (self._vocab_size,)

    def _drain(self, name: str, buffers: list[deque], timeout: float | None) -> list[dict]:
        executor = self._executor
        if running_loop() is not None:
            executor.misuses.append(f"read {name} on the event loop")
        with executor.lock:
            if not self._NEWER:
                assert executor.open_buffers is not None, "IterationResult is not instantiated"
                if timeout != 0 and executor.requests:
                    executor.misuses.append(f"read {name} until the engine falls quiet")
                if name not in executor.open_buffers:
                    return []
                executor.open_buffers.remove(name)
            return [buffer.popleft() for buffer in buffers for _ in range(len(buffer))]


class BuiltLlm(Llm12):
    _ARGS = configs.BuiltArgs


class Llm13(Llm12):
    _ARGS = configs.Args13
    _NEWER = True

    def generate_async(
        self, inputs: list[int], *, priority: float = 0.5, **others: Any
    ) -> RequestOutput:
        if not 0 <= priority <= 1:
            raise ValueError("priority must be in [0, 1]")
        return self._submit(inputs, priority=priority, **others)

    def _check(self, inputs: list[int], sampling: Any, cache_salt: str | None) -> None:
        super()._check(inputs, sampling, cache_salt)
        speculation = self.args.speculative_config
        if speculation is None or isinstance(speculation, configs.NGram13):
            return
        if sampling.min_tokens:
            raise ValueError("min_length is not supported with one-model speculative decoding")
        if sampling.prompt_ignore_length and not speculation.enable_penalty:
            raise ValueError("penalties require 'enable_penalty: true'")

    def get_stats(self, timeout: float | None = 2) -> list[dict]:
        if self._executor.paused:
            raise TimeoutError("the rank did not answer the RPC in time")
        return super().get_stats(timeout)

    def _check_health(self) -> bool:
        return self._executor is not None and self._executor._error_queue.empty()
