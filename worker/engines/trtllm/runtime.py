"""One loaded `LLM`. Only `generate` may be called on the event loop: everything else blocks."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvtransfer.cuda_ipc import configure_ucx
from kvtransfer.settings import DEFAULT_BACKEND, TransferSettings
from protocol.errors import SetupError
from protocol.logs import log
from protocol.model import ModelLimits
from protocol.worker_pb2 import Sampling, WorkOrder
from worker.engines.external.checkpoint import CheckpointInfo
from worker.engines.external.errors import one_line
from worker.engines.external.layout import note_nixl_backend
from worker.engines.trtllm.abilities import Abilities
from worker.engines.trtllm.adapters import load_adapters
from worker.engines.trtllm.definition import TrtllmDefinition
from worker.engines.trtllm.layout import kv_layout
from worker.engines.trtllm.library import Library
from worker.engines.trtllm.llm_args import llm_args
from worker.engines.trtllm.sampling import RequestPhase, sampling_params
from worker.settings import EngineSpec

_NIXL_BACKEND_VARIABLE = "TRTLLM_NIXL_KVCACHE_BACKEND"


@dataclass(frozen=True)
class Polled:
    events: list[dict[str, Any]]
    # Of the latest step's KV cache; empty if there was no step.
    kv_stats: dict[str, Any]
    # Of all the steps since the last poll.
    drafted_tokens: int
    accepted_draft_tokens: int


class Runtime:
    def __init__(self, spec: EngineSpec, transfer: TransferSettings) -> None:
        """Loads the model. Raises SetupError if the operator can fix the cause."""
        TrtllmDefinition(spec.name).check_worker(spec, transfer)
        # Before the library is imported, so that its ranks inherit these variables.
        backend = _choose_nixl_backend(transfer)
        if spec.gpus:
            configure_ucx()
        self.library = library = Library.load()
        llm_class = library.llm_class(built=bool(spec.pool.engine_dir))
        checkpoint = CheckpointInfo.read(spec.model.folder())
        folder = spec.model.folder(weights=spec.weights != "random" and not spec.pool.engine_dir)
        self.vocab_size = ModelLimits.read(folder).vocab_size
        self.layout = kv_layout(spec, checkpoint)
        # The hand-off state is a private format, which changes between releases.
        self.layout.details["tensorrt_llm"] = library.version
        note_nixl_backend(self.layout, backend)
        self.adapters = load_adapters(spec)
        try:
            args = llm_args(spec, folder, transfer, self.adapters, library)
            self._llm = llm_class(**args)
        except (ValueError, RuntimeError) as error:
            raise SetupError(f"TensorRT-LLM did not start: {one_line(error)}") from error
        self.abilities = Abilities.of(spec.pool, args, library)

    def warm_up(self) -> None:
        """Must come before `poll`, and from a thread with no event loop.

        The first request creates the queues of events and statistics, and ties them to its loop.
        """
        order = WorkOrder(prompt_tokens=1, sampling=Sampling(max_tokens=2))
        self.generate(order, RequestPhase([0], max_tokens=2, drawn_before=0)).result()

    def generate(self, order: WorkOrder, phase: RequestPhase) -> Any:
        """The library's result, to be iterated on the calling thread's loop."""
        api = self.library.api
        lora_request = None
        if order.adapter:
            adapter = self.adapters[order.adapter]
            lora_request = api.LoRARequest(order.adapter, adapter.id, str(adapter.folder))
        # A digest, as the library limits a salt's length.
        salt = hashlib.sha256(order.cache_salt.encode()).hexdigest() if order.cache_salt else None
        return self._llm.generate_async(
            phase.inputs,
            sampling_params=sampling_params(api, order, phase, self.vocab_size),
            lora_request=lora_request,
            streaming=getattr(phase.hand_off, "request_type", None) != "context_only",
            disaggregated_params=phase.hand_off,
            cache_salt=salt,
        )

    def poll(self) -> Polled:
        """Drains the library's buffers, so it must have one caller. Raises if the library died."""
        executor = self._llm._executor
        if not self._is_healthy(executor):
            raise RuntimeError("TensorRT-LLM's executor has stopped")
        # On 1.2, a read that finds a buffer empty shuts it until the next request comes.
        if reopen := getattr(executor, "_maybe_initialize_iteration_results", None):
            reopen()
        events = _drain(self._llm.get_kv_cache_events)
        steps = [step for step in _drain(self._llm.get_stats) if not step.get("attentionDpRank")]
        drafts = [step.get("specDecodingStats") or {} for step in steps]
        return Polled(
            events,
            (steps[-1].get("kvCacheStats") if steps else None) or {},
            sum(each.get("numDraftTokens", 0) for each in drafts),
            sum(each.get("numAcceptedTokens", 0) for each in drafts),
        )

    def shutdown(self) -> None:
        """May never return if a rank has died."""
        self._llm.shutdown()

    def _is_healthy(self, executor: Any) -> bool:
        if check := getattr(self._llm, "_check_health", None):
            if not check():
                return False
        elif executor is None or executor.is_shutdown():
            return False
        # On 1.2 a dead rank shows only here, until the next request finds it.
        errors = getattr(executor, "_error_queue", None)
        return errors is None or bool(errors.empty())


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
