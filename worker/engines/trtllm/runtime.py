"""One loaded `LLM`. Only `generate` may be called on the event loop: everything else blocks."""

import hashlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvtransfer.cuda_ipc import configure_ucx
from kvtransfer.settings import DEFAULT_BACKEND, TransferSettings
from protocol.adapter_ids import name_in
from protocol.errors import SetupError
from protocol.logs import log
from protocol.model import ModelLimits
from protocol.worker_pb2 import Sampling, WorkOrder
from worker.engines.external.checkpoint import CheckpointInfo
from worker.engines.external.errors import one_line, root_cause
from worker.engines.external.grammars import GrammarChecker
from worker.engines.external.layout import note_nixl_backend, note_no_transfer
from worker.engines.trtllm.abilities import Abilities
from worker.engines.trtllm.adapters import load_adapters
from worker.engines.trtllm.definition import TrtllmDefinition
from worker.engines.trtllm.layout import kv_layout
from worker.engines.trtllm.library import Library
from worker.engines.trtllm.llm_args import llm_args
from worker.engines.trtllm.mpi import has_mpi, spawn_fault
from worker.engines.trtllm.releases import attention_ranks, transfer_obstacle
from worker.engines.trtllm.sampling import RequestPhase, library_priority, sampling_params
from worker.settings import EngineSpec

# As often as routers are sent events and load.
POLL_INTERVAL_S = 0.05
_CAPACITY_TIMEOUT_S = 30.0
# How many polls the first event and the first statistics may be apart, if there are both.
_CAPACITY_POLLS = 20
_NIXL_BACKEND_VARIABLE = "TRTLLM_NIXL_KVCACHE_BACKEND"


@dataclass(frozen=True)
class Polled:
    """What is new of one rank."""

    events: list[dict[str, Any]]
    # Of the latest step's KV cache; empty if there was no step.
    kv_stats: dict[str, Any]
    # Of all the steps since the last poll.
    drafted_tokens: int
    accepted_draft_tokens: int


class Runtime:
    # Known after `warm_up`: one rank's pool on the GPU, and the free blocks of all its pools.
    total_blocks: int
    idle_free_blocks: int

    def __init__(self, spec: EngineSpec, transfer: TransferSettings) -> None:
        """Loads the model. Raises SetupError if the operator can fix the cause."""
        TrtllmDefinition(spec.name).check_worker(spec, transfer)
        # Before the library is imported, so that its ranks inherit these variables.
        backend = _choose_nixl_backend(transfer)
        if spec.gpus:
            configure_ucx()
        if has_mpi() and (fault := spawn_fault(spec.pool.parallel_gpus)):
            raise SetupError(f"TensorRT-LLM cannot start its ranks: {fault}")
        self.library = library = Library.load()
        self.ranks = attention_ranks(spec.pool)
        self._spec = spec
        self._early_events: list[dict[str, Any]] = []
        llm_class = library.llm_class(built=bool(spec.pool.engine_dir))
        checkpoint = CheckpointInfo.read(spec.model.folder())
        folder = spec.model.folder(weights=spec.weights != "random" and not spec.pool.engine_dir)
        self.vocab_size = ModelLimits.read(folder).vocab_size
        self.layout = kv_layout(spec, checkpoint)
        # The hand-off state is a private format, which changes between releases.
        self.layout.details["tensorrt_llm"] = library.version
        note_nixl_backend(self.layout, backend)
        if obstacle := transfer_obstacle(spec.pool, checkpoint):
            note_no_transfer(self.layout, spec.pool.role, obstacle)
        self.adapters = load_adapters(spec)
        self.grammars = _open_grammars(spec, self.vocab_size)
        guided_backend = "llguidance" if self.grammars else "xgrammar"
        try:
            args = llm_args(spec, folder, transfer, self.adapters, library, guided_backend)
            self._llm = llm_class(**args)
        except (ValueError, TypeError, AssertionError, RuntimeError) as error:
            # Whatever fails in a rank comes as one message, and has the reason as its cause.
            reason = one_line(root_cause(error))
            raise SetupError(f"TensorRT-LLM did not start: {reason}") from error
        self.abilities = Abilities.of(spec.pool, args, library, has_lark=bool(self.grammars))

    def warm_up(self) -> None:
        """Must come before `poll`, and from a thread with no event loop. Raises SetupError.

        The first request creates the queues of events and statistics, and ties them to its loop.
        Each adapter is used once, so that one that cannot be loaded stops the start.
        """
        phase = RequestPhase([0], max_tokens=2, drawn_before=0)
        order = WorkOrder(prompt_tokens=1, sampling=Sampling(max_tokens=2))
        for rank in range(self.ranks) if self.ranks > 1 else [None]:
            self.generate(order, phase, rank).result()
        for order.adapter in self.adapters:
            try:
                self.generate(order, phase, None).result()
            except Exception as error:  # the adapter's loader passes on those of any file format
                reason = one_line(root_cause(error))
                raise SetupError(
                    f"adapters.{name_in(order.adapter)} does not load: {reason}"
                ) from error
        self._read_capacity()

    def generate(
        self, order: WorkOrder, phase: RequestPhase, rank: int | None, lark: str = ""
    ) -> Any:
        """The library's result, to be iterated on the calling thread's loop."""
        api = self.library.api
        lora_request = None
        if order.adapter:
            adapter = self.adapters[order.adapter]
            lora_request = api.LoRARequest(order.adapter, adapter.id, str(adapter.folder))
        # A digest, as the library limits a salt's length.
        salt = hashlib.sha256(order.cache_salt.encode()).hexdigest() if order.cache_salt else None
        options: dict[str, Any] = {}
        if rank is not None:
            options["scheduling_params"] = self.library.on_rank(rank)
        if self.library.takes_priority:
            options["priority"] = library_priority(order)
        return self._llm.generate_async(
            phase.inputs,
            sampling_params=sampling_params(api, order, phase, self.vocab_size, lark),
            lora_request=lora_request,
            streaming=getattr(phase.hand_off, "request_type", None) != "context_only",
            disaggregated_params=phase.hand_off,
            cache_salt=salt,
            **options,
        )

    def poll(self) -> list[Polled]:
        """For each rank. Only one thread may drain the buffers. Raises if the library died."""
        executor = self._llm._executor
        if not self._is_healthy(executor):
            raise RuntimeError("TensorRT-LLM's executor has stopped")
        # On 1.2, a read that finds a buffer empty shuts it until the next request comes.
        if reopen := getattr(executor, "_maybe_initialize_iteration_results", None):
            reopen()
        events, self._early_events = self._early_events + _drain(self._llm.get_kv_cache_events), []
        steps = _drain(self._llm.get_stats)
        return [_of_rank(rank, events, steps) for rank in range(self.ranks)]

    def shutdown(self) -> None:
        """May never return if a rank has died."""
        if self.grammars:
            self.grammars.close()
        self._llm.shutdown()

    def _read_capacity(self) -> None:
        """From the first KV event. Without block reuse there may be none, and statistics serve."""
        deadline_s = time.monotonic() + _CAPACITY_TIMEOUT_S
        events: list[dict[str, Any]] = []
        pools: dict[int, int] = {}
        stats: dict[str, Any] = {}
        polls_left = _CAPACITY_POLLS
        while polls_left and not (pools and stats):
            if time.monotonic() > deadline_s:
                raise SetupError(
                    "TensorRT-LLM reports neither KV events nor statistics; check engine_args"
                )
            time.sleep(POLL_INTERVAL_S)
            of_ranks = self.poll()
            events += [event for polled in of_ranks for event in polled.events]
            pools |= _pool_sizes(of_ranks[0].events)
            stats = of_ranks[0].kv_stats or stats
            polls_left -= bool(pools or stats)
        self._early_events = events
        asked_tokens = self._spec.block_tokens
        if (block_tokens := stats.get("tokensPerBlock") or asked_tokens) != asked_tokens:
            raise SetupError(
                f"block_tokens is {asked_tokens}, but TensorRT-LLM uses blocks of {block_tokens} "
                f"tokens for this model on this GPU: set block_tokens to {block_tokens}"
            )
        # Not `maxNumBlocks`, which counts the host tier's blocks too.
        self.idle_free_blocks = stats.get("freeNumBlocks", 0)
        self.total_blocks = pools[max(pools)] if pools else self.idle_free_blocks

    def _is_healthy(self, executor: Any) -> bool:
        if check := getattr(self._llm, "_check_health", None):
            if not check():
                return False
        elif executor is None or executor.is_shutdown():
            return False
        # On 1.2 a dead rank shows only here, until the next request finds it.
        errors = getattr(executor, "_error_queue", None)
        return errors is None or bool(errors.empty())


def _open_grammars(spec: EngineSpec, vocab_size: int) -> GrammarChecker | None:
    """None where the library's llguidance backend would not start, or is not wanted."""
    is_wanted = spec.pool.engine_args.get("guided_decoding_backend", "llguidance") == "llguidance"
    # The C++ runtime has only xgrammar, and the library cannot convert another kind of tokeniser.
    has_tokenizer = (spec.model.tokenizer_folder() / "tokenizer.json").exists()
    if not is_wanted or spec.pool.engine_dir or not has_tokenizer:
        return None
    grammars = GrammarChecker.open(spec.model)
    if grammars and grammars.vocab_size > vocab_size:
        grammars.close()
        return None
    return grammars


def _of_rank(rank: int, events: list[dict[str, Any]], steps: list[dict[str, Any]]) -> Polled:
    steps = [step for step in steps if (step.get("attentionDpRank") or 0) == rank]
    drafts = [step.get("specDecodingStats") or {} for step in steps]
    return Polled(
        [event for event in events if (event.get("attention_dp_rank") or 0) == rank],
        (steps[-1].get("kvCacheStats") if steps else None) or {},
        sum(each.get("numDraftTokens", 0) for each in drafts),
        sum(each.get("numAcceptedTokens", 0) for each in drafts),
    )


def _pool_sizes(events: list[dict[str, Any]]) -> dict[int, int]:
    """The GPU blocks of each pool that the events announce, by its attention window."""
    return {
        event.get("window_size") or 0: event["data"]["num_blocks_per_cache_level"][0]
        for event in events
        if event["data"]["type"] == "created"
    }


def _choose_nixl_backend(transfer: TransferSettings) -> str:
    if transfer.backend != DEFAULT_BACKEND:
        os.environ[_NIXL_BACKEND_VARIABLE] = transfer.backend
    return os.environ.get(_NIXL_BACKEND_VARIABLE, DEFAULT_BACKEND)


def _drain(read: Callable[..., list[dict[str, Any]]]) -> list[dict[str, Any]]:
    try:
        # With a timeout, 1.2 returns only once no step has run for that long.
        return read(timeout=0)
    except Exception as error:  # 1.3 gives a rank one second to answer, which a busy one can miss
        log.warning("a read of TensorRT-LLM's events or statistics failed: %s", one_line(error))
        return []
