"""The `LLM` class of each release line."""

import itertools
import json
from collections import deque
from pathlib import Path
from typing import Any, ClassVar

from tests.trtllm_standin import configs, params
from tests.trtllm_standin.executor import Executor, Request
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
        self._executor = Executor(self.args, newer=self._NEWER, built=built)

    def generate_async(
        self,
        inputs: list[int],
        sampling_params: Any = None,
        lora_request: params.LoRARequest | None = None,
        *,
        streaming: bool = False,
        disaggregated_params: Any = None,
        cache_salt: str | None = None,
    ) -> RequestOutput:
        executor = self._executor
        if executor is None:
            raise RuntimeError("LLM is shutting down")
        if not executor._error_queue.empty():
            raise params.EngineDeadError("a rank has died")
        self._check(inputs, sampling_params, cache_salt)
        # Without a lora_config the adapter is ignored, as it is inside a CUDA graph on 1.2.
        in_graph = not self._NEWER and getattr(self.args, "cuda_graph_config", None)
        applied = lora_request and self.args.lora_config and not in_graph
        lora_id = lora_request.lora_int_id if applied else 0
        request = Request(
            next(self._ids),
            list(inputs),
            len(inputs),
            sampling_params,
            streaming,
            disaggregated_params,
            lora_id,
            scope=f"{lora_id} {cache_salt}",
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
            if len(inputs) > (transceiver.max_tokens_in_buffer or len(inputs)):
                executor.misuses.append("a prompt overflowed the transfer buffer")
        request.result = RequestOutput(
            lambda: executor.abort(request), executor.wants_logprobs(sampling_params)
        )
        executor.enqueue(request)
        return request.result

    def get_kv_cache_events(self, timeout: float | None = 2) -> list[dict]:
        return self._drain("events", self._executor.cache.events, timeout)

    def get_stats(self, timeout: float | None = 2) -> list[dict]:
        return self._drain("stats", self._executor.stats, timeout)

    def shutdown(self) -> None:
        assert running_loop() is None, "shutting down would block the event loop"
        if self._executor is not None:
            self._executor.shutdown()
            self._executor = None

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

    def _drain(self, name: str, buffer: deque, timeout: float | None) -> list[dict]:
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
            drained = list(buffer)
            buffer.clear()
        return drained


class BuiltLlm(Llm12):
    _ARGS = configs.BuiltArgs


class Llm13(Llm12):
    _ARGS = configs.Args13
    _NEWER = True

    def get_stats(self, timeout: float | None = 2) -> list[dict]:
        if self._executor.paused:
            raise TimeoutError("the rank did not answer the RPC in time")
        return super().get_stats(timeout)

    def _check_health(self) -> bool:
        return self._executor is not None and self._executor._error_queue.empty()
