"""One loaded `AsyncLLM`. Making it and `shutdown` block; the rest is for the event loop."""

import itertools
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import suppress
from typing import Any

from kvtransfer.cuda_ipc import configure_ucx
from kvtransfer.settings import TransferSettings
from protocol import worker_pb2 as pb
from protocol.errors import SetupError
from protocol.model import ModelLimits
from worker.engines.adapter_files import AdapterFiles, find_adapters
from worker.engines.external.checkpoint import CheckpointInfo
from worker.engines.external.errors import one_line
from worker.engines.external.grammars import GrammarChecker
from worker.engines.external.layout import note_nixl_backend, note_no_transfer
from worker.engines.vllm.block_index import library_salt
from worker.engines.vllm.definition import VllmDefinition
from worker.engines.vllm.layout import kv_layout
from worker.engines.vllm.library import VllmLibrary
from worker.engines.vllm.llm_args import MAX_ADDED_ADAPTERS, connector_args, llm_args
from worker.settings import EngineSpec

_HYBRID_ARG = "disable_hybrid_kv_cache_manager"


class StatsLogger:
    """Stands for all of vLLM's stat loggers. It is called on the event loop after each step."""

    def __init__(self) -> None:
        # Takes vLLM's SchedulerStats and IterationStats, either of which may be None.
        self.listener: Callable[[Any, Any], None] | None = None

    def record(self, scheduler_stats: Any, iteration_stats: Any, *_: Any, **__: Any) -> None:
        if self.listener is not None:
            self.listener(scheduler_stats, iteration_stats)

    def log_engine_initialized(self) -> None:
        pass

    def record_admission_rejection(self, _reason: Any) -> None:
        pass


class VllmRuntime:
    def __init__(self, spec: EngineSpec, transfer: TransferSettings, host: str) -> None:
        """Loads the model. Raises SetupError if the operator can fix the cause."""
        VllmDefinition(spec.name).check_worker(spec, transfer)
        # Before vLLM starts its processes, so that they inherit these variables.
        configure_ucx()
        self.library = library = VllmLibrary.load()
        folder = spec.model.folder(weights=spec.weights != "random")
        adapters = find_adapters(spec)
        self.stats = StatsLogger()
        # The events hold prompts' tokens, so their socket is a file that only this user can open.
        self._socket_folder = tempfile.TemporaryDirectory(prefix="baton-kv-")
        self._event_address = f"ipc://{self._socket_folder.name}/events"
        start_errors: tuple[type[Exception], ...]
        start_errors = (TypeError, RuntimeError, *library.request_errors)
        try:
            args, obstacle = self._complete(spec, llm_args(spec, folder, adapters), transfer, host)
            self._llm = library.AsyncLLM.from_engine_args(
                library.AsyncEngineArgs(**args), stat_loggers=[lambda *_: self.stats]
            )
        except start_errors as error:
            self._socket_folder.cleanup()
            raise SetupError(f"vLLM did not start: {_start_fault(spec, error)}") from error
        # Both save CPU on every token. vLLM always adds a Prometheus logger, which nobody reads
        # here, and looks up an environment variable for each token unless told to cache them.
        self._llm.logger_manager = self.stats
        library.enable_envs_cache()
        config = self._llm.vllm_config
        self.transfers_kv = "kv_transfer_config" in args
        self.vocab_size = ModelLimits.read(folder).vocab_size
        self.kv_tokens = _kv_tokens(config.cache_config)
        # Newer releases have only this runner.
        self.draws_by_position = getattr(config, "use_v2_model_runner", True)
        self.grammars = GrammarChecker.open(spec.model)
        self._first_adapters = adapters
        # The `LoRARequest` of each adapter, by its id.
        self.adapters: dict[str, Any] = {}
        # A number is never reused, because vLLM reads no files for a number that it knows.
        self._adapter_numbers = itertools.count(1)
        self.features = self._features(spec)
        self.layout = kv_layout(spec, CheckpointInfo.read(folder))
        # vLLM's own handshake refuses a peer that differs in either of these.
        self.layout.details.update({"vllm": library.version, "model folder": str(folder)})
        note_nixl_backend(self.layout, transfer.backend)
        if obstacle:
            note_no_transfer(self.layout, spec.pool.role, obstacle)

    @property
    def is_dead(self) -> bool:
        return bool(self._llm.errored)

    async def warm_up(self) -> None:
        for files in self._first_adapters:
            await self.add_adapter(files)
        args = {"max_tokens": 2, "detokenize": False}
        async for _ in self.generate("warm_up", pb.WorkOrder(), [0], args):
            pass

    async def add_adapter(self, files: AdapterFiles) -> None:
        """Loads it now, because an adapter that fails to load in a step ends vLLM's core."""
        key = f"adapters.{files.name}"
        if files.id in self.adapters:
            return
        if len(self.adapters) == len(self._first_adapters) + MAX_ADDED_ADAPTERS:
            raise SetupError(
                f"{key}: this worker has been given {MAX_ADDED_ADAPTERS} adapters since it "
                "started, and can take no more; replace it with `baton drain`"
            )
        number = next(self._adapter_numbers)
        request = self.library.LoRARequest(files.id, number, str(files.folder))
        try:
            await self._llm.add_lora(request)
        except Exception as error:  # vLLM raises nothing narrower for a call to its core
            # vLLM keeps an adapter whose shapes do not fit, where it could evict a good one.
            with suppress(Exception):
                await self._llm.remove_lora(number)
            raise SetupError(f"{key} does not load: {one_line(error)}") from None
        self.adapters[files.id] = request

    def generate(
        self,
        request_id: str,
        order: pb.WorkOrder,
        tokens: list[int],
        sampling_args: dict[str, Any],
        grammar: str = "",
    ) -> AsyncGenerator[Any, None]:
        """Yields each step's new tokens. Closing the generator aborts the request."""
        library = self.library
        params = library.SamplingParams(
            output_kind=library.RequestOutputKind.DELTA,
            structured_outputs=library.StructuredOutputsParams(grammar=grammar)
            if grammar
            else None,
            **sampling_args,
        )
        outputs: AsyncGenerator[Any, None] = self._llm.generate(
            library.tokens_input(tokens, cache_salt=library_salt(order)),
            params,
            request_id,
            lora_request=self.adapters.get(order.adapter),
            # vLLM serves the lowest number first.
            priority=-order.priority,
        )
        return outputs

    def kv_events(self) -> AsyncIterator[tuple[int, bytes]]:
        return self.library.subscribe(self._event_address)

    async def free_kv(self, request_ids: list[str]) -> list[str]:
        """Returns those that cannot be freed yet. The core has by then seen every earlier call."""
        if not self.transfers_kv:
            return []
        of_ranks = await self._llm.collective_rpc("baton_free_kv", args=(request_ids,))
        return list({each for of_rank in of_ranks for each in of_rank})

    async def drop_cached_kv(self) -> None:
        """Running requests compute theirs again. Raises if vLLM cannot do it."""
        if not await self._llm.reset_prefix_cache(reset_running_requests=True):
            raise RuntimeError("its prefix cache may hold wrong KV, and could not be emptied")

    def shutdown(self) -> None:
        self._llm.shutdown()
        self._socket_folder.cleanup()

    def _complete(
        self, spec: EngineSpec, args: dict[str, Any], transfer: TransferSettings, host: str
    ) -> tuple[dict[str, Any], str | None]:
        """Adds the arguments that are objects of vLLM's, and those that depend on the model.

        Also returns why the worker cannot transfer KV, if it cannot.
        """
        library = self.library
        args.pop("kv_transfer_config", None)
        # Before anything is loaded, this also refuses an architecture that vLLM lacks.
        model = library.AsyncEngineArgs(**args).create_model_config()
        if model.runner_type != "generate":
            raise SetupError("model: it generates no text, so no engine can serve it")
        if not (obstacle := _transfer_obstacle(spec, model, library)):
            args["kv_transfer_config"] = library.KVTransferConfig(
                **connector_args(spec, transfer, host)
            )
            if not library.fails_hybrid_reads:
                args[_HYBRID_ARG] = True
        args |= {
            "structured_outputs_config": library.StructuredOutputsConfig(backend="guidance"),
            "kv_events_config": library.KVEventsConfig(
                enable_kv_cache_events=True, publisher="zmq", endpoint=self._event_address
            ),
        }
        return args, obstacle

    def _features(self, spec: EngineSpec) -> frozenset[pb.Feature]:
        features = {
            pb.FEATURE_LOGPROBS,
            pb.FEATURE_PROMPT_LOGPROBS,
            pb.FEATURE_PENALTIES,
            pb.FEATURE_SEED,
        }
        if not spec.pool.speculation:
            features |= {pb.FEATURE_LOGIT_BIAS, pb.FEATURE_MIN_P}
        if self.grammars:
            features |= {pb.FEATURE_GRAMMAR, pb.FEATURE_LARK}
            # It is the connector that leads a grammar through the reply so far.
            features |= {pb.FEATURE_GRAMMAR_RESUME} if self.transfers_kv else set()
        return frozenset(features)


def _start_fault(spec: EngineSpec, error: Exception) -> str:
    """The core's own exception stays in its process, and only the log has it."""
    if "core initialization failed" not in str(error):
        return one_line(error)
    fault = "its core process failed, and the worker's log has the cause"
    cache_tokens, context = spec.pool.kv_cache_tokens, spec.max_context_tokens
    # The other engines shorten the context to fit a small kv_cache_tokens, but vLLM does not start.
    if not cache_tokens:
        return f"{fault}; if the KV cache is too small, lower max_context_tokens ({context})"
    if cache_tokens < context:
        return (
            f"{fault}; vLLM needs room for one whole context, "
            f"but kv_cache_tokens ({cache_tokens}) is less than max_context_tokens ({context})"
        )
    return fault


def _transfer_obstacle(spec: EngineSpec, model: Any, library: VllmLibrary) -> str | None:
    if spec.pool.pipeline_parallel > 1:
        return "vLLM's connector does not support pipeline_parallel"
    if model.is_hybrid or model.is_attention_free:
        return "vLLM's prefill draws no first token for a model with state-space layers"
    if spec.pool.engine_args.get(_HYBRID_ARG) is False and not library.fails_hybrid_reads:
        return f"with engine_args.{_HYBRID_ARG} false, this vLLM would miss a failed transfer"
    return None


def _kv_tokens(cache: Any) -> int:
    """vLLM keeps one block for itself. Cache groups share the blocks, so a hybrid has fewer."""
    tokens = (cache.num_gpu_blocks - 1) * cache.block_size
    return int(min(tokens, cache.kv_cache_size_tokens or tokens))
