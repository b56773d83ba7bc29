"""The library's step loop, on a thread in place of its rank processes."""

import dataclasses
import queue
import random
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

from tests.trtllm_standin import model, params
from tests.trtllm_standin.guides import Guides
from tests.trtllm_standin.kv_cache import BlockCache
from tests.trtllm_standin.result import CompletionOutput, RequestOutput, Response, deliver
from tests.trtllm_standin.transceiver import Transceiver, fetch

_STEP_S = 0.002
KV_BYTES_PER_TOKEN = 1024


@dataclass(eq=False)
class Request:
    id: int
    tokens: list[int]
    prompt_tokens: int
    sampling: params.SamplingParams12
    streaming: bool
    hand_off: Any
    lora_id: int
    scope: str
    rank: int
    priority: float
    result: RequestOutput = field(init=False)
    unsent: CompletionOutput = field(default_factory=CompletionOutput)
    # Of all tokens but the last; None until it has been computed or received.
    kv: int | None = None
    cached_tokens: int = 0
    draws: int = 0
    blocks: int = 0
    aborted: bool = False
    arrived_s: float = field(default_factory=time.monotonic)
    scheduled_s: float = 0
    received_s: float = 0

    def is_a(self, request_type: str) -> bool:
        return self.hand_off is not None and self.hand_off.request_type == request_type

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_tokens


class Executor:
    """Names without an underscore that the library lacks are for tests to steer and watch it by."""

    def __init__(self, args: Any, guides: Guides, *, newer: bool, built: bool) -> None:
        ranks = range(args.tensor_parallel_size) if args.enable_attention_dp else [None]
        self.caches = [BlockCache(args.kv_cache_config, rank) for rank in ranks]
        self.cache = self.caches[0]
        # The blocks of other attention windows' pools, which the statistics count too.
        self.other_pools_blocks = 0
        self._guides = guides
        self._responses: list = []
        self._loaded_adapters: set[tuple[int, int]] = set()
        transceiver = args.cache_transceiver_config
        self.transceiver = Transceiver(transceiver and transceiver.kv_transfer_timeout_ms)
        self.stats: deque[dict] = deque(maxlen=1000)
        self.requests: list[Request] = []
        self.history: deque[Request] = deque(maxlen=1000)
        self.misuses: list[str] = []
        self.paused = False
        self.link = "up"  # or "stalled", or "broken"
        self.lock = threading.RLock()
        self.open_buffers: set[str] | None = None
        self._error_queue: queue.Queue[Exception] = queue.Queue()
        self._args, self._newer, self._built = args, newer, built
        self._rng = random.Random(42)
        self._stopped = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def is_shutdown(self) -> bool:
        return self._stopped.is_set()

    def shutdown(self) -> None:
        with self.lock:
            self._stopped.set()
            self.transceiver.close()

    def _maybe_initialize_iteration_results(self) -> None:
        self.open_buffers = {"events", "stats"}

    def enqueue(self, request: Request) -> None:
        with self.lock:
            self._maybe_initialize_iteration_results()
            self.requests.append(request)
            self.history.append(request)

    def abort(self, request: Request) -> None:
        with self.lock:
            if request in self.requests and request.is_a("generation_only") and request.kv is None:
                self.misuses.append("aborted while KV was arriving")
            request.aborted = True

    def crash(self, error: Exception) -> None:
        """Only the newer line tells the requests that are waiting."""
        with self.lock:
            self._error_queue.put(error)
            if self._newer:
                deliver([(each.result, params.EngineDeadError(error)) for each in self.requests])
            self.requests.clear()

    def used_blocks(self, rank: int = 0) -> int:
        with self.lock:
            running = sum(each.blocks for each in self.requests if each.rank == rank)
            return self.transceiver.pinned_blocks(rank) + running

    def _run(self) -> None:
        while not self._stopped.wait(_STEP_S):
            with self.lock:
                if self.requests and not self.paused and self._error_queue.empty():
                    try:
                        self._step()
                    except Exception as error:
                        self.crash(error)

    def _step(self) -> None:
        scheduler = getattr(self._args, "scheduler_config", None)
        by_priority = scheduler is not None and scheduler.waiting_queue_policy == "priority"
        for request in sorted(self.requests, key=lambda each: -each.priority * by_priority):
            if request.aborted:
                self._respond(request, "cancelled")
            elif request.blocks or self._admit(request):
                self._advance(request)
        deliver(self._responses)
        self._responses = []
        for rank, cache in enumerate(self.caches):
            cache.evict(self.used_blocks(rank))
        if getattr(self._args, "enable_iter_perf_stats", False):
            # Host blocks count as used. The KV statistics are rank 0's, on any rank's row.
            gpu_blocks = self.cache.gpu_blocks + self.other_pools_blocks
            total = gpu_blocks + self.cache.host_blocks
            free = gpu_blocks - self.used_blocks() * gpu_blocks // self.cache.gpu_blocks
            kv = {"maxNumBlocks": total, "freeNumBlocks": free, "usedNumBlocks": total - free}
            row = {"kvCacheStats": kv | {"tokensPerBlock": self.cache.block_tokens}}
            ranks = [{"attentionDpRank": rank} for rank in range(len(self.caches))]
            self.stats.extend([row | each for each in ranks] if self._newer else [row])

    def _admit(self, request: Request) -> bool:
        blocks = self.cache.blocks_for(request.prompt_tokens + request.sampling.max_tokens)
        running = sum(bool(each.blocks) for each in self.requests if each.rank == request.rank)
        if running >= self._args.max_batch_size:
            return False
        if self.used_blocks(request.rank) + blocks > self.cache.gpu_blocks:
            return False
        request.blocks, request.scheduled_s = blocks, time.monotonic()
        return True

    def _advance(self, request: Request) -> None:
        if request.kv is None and request.is_a("generation_only"):
            self._receive(request)
            return
        if request.kv is None:
            try:
                self._guides.scores(request.sampling, [])
            except ValueError:
                self._fail(request, f"cannot compile {request.sampling.guided_decoding}")
                return
            # Only a context request puts its adapter in the cache.
            self._loaded_adapters.add((request.rank, request.lora_id))
            request.cached_tokens = self.caches[request.rank].match(request.tokens, request.scope)
            request.kv = model.advance(request.lora_id, request.tokens[:-1])
        if request.lora_id and (request.rank, request.lora_id) not in self._loaded_adapters:
            raise RuntimeError("LoRA task not found in the host cache")
        # Accepted draft tokens come several to a response.
        for _ in range(3 if self._args.speculative_config else 1):
            if reason := self._draw(request):
                break
        if reason or request.streaming:
            self._respond(request, reason)

    def _receive(self, request: Request) -> None:
        hand_off = request.hand_off
        request_id = getattr(hand_off, "disagg_request_id", None) or hand_off.ctx_request_id
        state = fetch(hand_off.opaque_state, request_id) if self.link == "up" else None
        if state is None:
            if self.link == "up" and "asked for KV that is gone" not in self.misuses:
                self.misuses.append("asked for KV that is gone")
            late = time.monotonic() - request.scheduled_s > self.transceiver.timeout_s
            if late or self.link == "broken":
                self._fail(request, "Error in kv cache transfer for generation requests")
            return
        if self._newer:
            assert hand_off.schedule_style is params.DisaggScheduleStyle.CONTEXT_FIRST
            assert hand_off.ctx_info_endpoint == f"rank {hand_off.ctx_dp_rank}"
            for entry in hand_off.first_gen_log_probs or ():
                assert all(isinstance(each, params.Logprob) for each in entry.values())
                request.unsent.logprobs.append(entry)
        request.kv, request.received_s = state, time.monotonic()
        request.cached_tokens = request.prompt_tokens
        request.tokens += hand_off.first_gen_tokens
        request.unsent.token_ids += hand_off.first_gen_tokens
        self._respond(request, None)

    def _draw(self, request: Request) -> str | None:
        """Add a token. Returns the finish reason, if there is one now."""
        sampling = request.sampling
        request.kv = model.advance(request.kv, request.tokens[-1:])
        scores = model.logits(request.kv, sampling)
        full_sampler = self._newer or self._built or self._args.sampler_type == "TRTLLMSampler"
        if full_sampler:
            model.penalise(scores, request.tokens, sampling)
        end_id = None if sampling.ignore_eos else sampling.end_id
        if request.generated < (sampling.min_tokens or 0):
            scores.pop(end_id, None)
        scores = self._guides.scores(sampling, request.tokens[request.prompt_tokens :]) or scores
        rng = self._rng
        if full_sampler and sampling.seed is not None:
            assert sampling.seed < 1 << 63, "overflow in a tensor of int64"
            rng = random.Random(f"{sampling.seed} {request.draws}")
        candidates = model.within_min_p(scores, sampling) if full_sampler else scores
        token = model.draw(candidates, sampling, rng)
        request.draws += 1
        request.tokens.append(token)
        request.unsent.token_ids.append(token)
        if self.wants_logprobs(sampling):
            drawn = token if self._newer else None
            request.unsent.logprobs.append(model.logprobs(scores, sampling.logprobs, drawn))
        if token == end_id:
            if self._built:
                request.unsent.token_ids.pop()
            return "stop"
        if request.generated >= sampling.max_tokens:
            return "length"
        if token in (sampling.stop_token_ids or ()) and not (self._newer and sampling.ignore_eos):
            if not sampling.include_stop_str_in_output:
                request.unsent.token_ids.pop()
            return "stop"
        return None

    def wants_logprobs(self, sampling: params.SamplingParams12) -> bool:
        return sampling.logprobs is not None if self._newer else bool(sampling.logprobs)

    def _respond(self, request: Request, reason: str | None) -> None:
        output, request.unsent = request.unsent, CompletionOutput()
        output.finish_reason = reason
        if request.sampling.return_perf_metrics:
            output.request_perf_metrics = _perf_metrics(request)
        if reason == "length" and request.is_a("context_only"):
            output.disaggregated_params = self._offer(request, output)
        if reason:
            self.requests.remove(request)
            if request.kv is not None:
                self.caches[request.rank].store(request.tokens[:-1], request.scope)
        self._responses.append((request.result, Response(output, request.cached_tokens)))

    def _offer(self, request: Request, output: CompletionOutput) -> Any:
        request_id = getattr(request.hand_off, "disagg_request_id", None) or request.id
        newer_fields = {
            "ctx_dp_rank": request.rank,
            "ctx_info_endpoint": f"rank {request.rank}",
            "schedule_style": params.DisaggScheduleStyle.CONTEXT_FIRST,
            "first_gen_log_probs": list(output.logprobs) or None,
        }
        return dataclasses.replace(
            request.hand_off,
            first_gen_tokens=request.tokens[-1:],
            ctx_request_id=request.id,
            opaque_state=self.transceiver.offer(
                request_id, request.kv, request.blocks, request.rank
            ),
            **newer_fields if self._newer else {},
        )

    def _fail(self, request: Request, message: str) -> None:
        self.requests.remove(request)
        self._responses.append((request.result, params.RequestError(message)))


def _perf_metrics(request: Request) -> SimpleNamespace:
    received = bool(request.received_s)
    timing = SimpleNamespace(
        arrival_time=timedelta(seconds=request.arrived_s),
        first_scheduled_time=timedelta(seconds=request.scheduled_s),
        kv_cache_transfer_start=timedelta(seconds=received * request.scheduled_s),
        kv_cache_transfer_end=timedelta(seconds=request.received_s),
        kv_cache_size=received * request.prompt_tokens * KV_BYTES_PER_TOKEN,
    )
    return SimpleNamespace(timing_metrics=timing)
