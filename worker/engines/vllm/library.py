"""Imports vLLM. Every name of it that the worker's own process uses is looked up here."""

import os
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, Self

from protocol.errors import SetupError
from worker.engines.external.errors import one_line
from worker.engines.vllm.definition import INSTALL_HINT
from worker.engines.vllm.hand_off_state import WORKER_PID_VARIABLE

_DEFAULT_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    # `baton profile` writes its result to standard output, where vLLM would log.
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    # A worker's ranks are all on one node.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_FIXED_ENVIRONMENT = {
    # A worker has gRPC's threads, which do not survive a fork.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    # A step's outputs must come in one turn of the event loop, to make one frame and be timed.
    "VLLM_V1_OUTPUT_PROC_CHUNK_SIZE": "1000000",
}


@dataclass(frozen=True)
class VllmLibrary:
    version: str
    # Whether a failed read of KV is noticed in a model with several cache groups. 0.26 goes on
    # from whatever the blocks held.
    fails_hybrid_reads: bool
    # What a request at fault raises. Newer releases have an exception of their own for it.
    request_errors: tuple[type[Exception], ...]
    AsyncLLM: Any
    AsyncEngineArgs: Any
    EngineGenerateError: type[Exception]
    KVEventsConfig: Any
    KVTransferConfig: Any
    LoRARequest: Any
    RequestOutputKind: Any
    SamplingParams: Any
    StructuredOutputsConfig: Any
    StructuredOutputsParams: Any
    enable_envs_cache: Callable[[], None]
    tokens_input: Any
    # Takes the event socket's address, and yields each batch of KV events with its number.
    subscribe: Callable[[str], AsyncIterator[tuple[int, bytes]]]

    @classmethod
    def load(cls) -> Self:
        """Blocks for many seconds."""
        for name, value in _DEFAULT_ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        os.environ.update(_FIXED_ENVIRONMENT | {WORKER_PID_VARIABLE: str(os.getpid())})
        try:
            from vllm import __version__, config, envs, exceptions, sampling_params
            from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
            from vllm.engine.arg_utils import AsyncEngineArgs
            from vllm.inputs.engine import tokens_input
            from vllm.lora.request import LoRARequest
            from vllm.v1.engine.async_llm import AsyncLLM
            from vllm.v1.engine.exceptions import EngineGenerateError
        except (ImportError, OSError, RuntimeError) as error:
            raise SetupError(
                f"vLLM is installed but does not import ({one_line(error)}): {INSTALL_HINT}"
            ) from error
        return cls(
            version=__version__,
            fails_hybrid_reads=hasattr(KVConnectorBase_V1, "get_transfer_results"),
            request_errors=(ValueError, getattr(exceptions, "VLLMClientError", ValueError)),
            AsyncLLM=AsyncLLM,
            AsyncEngineArgs=AsyncEngineArgs,
            EngineGenerateError=EngineGenerateError,
            KVEventsConfig=config.KVEventsConfig,
            KVTransferConfig=config.KVTransferConfig,
            LoRARequest=LoRARequest,
            RequestOutputKind=sampling_params.RequestOutputKind,
            SamplingParams=sampling_params.SamplingParams,
            StructuredOutputsConfig=config.StructuredOutputsConfig,
            StructuredOutputsParams=sampling_params.StructuredOutputsParams,
            enable_envs_cache=envs.enable_envs_cache,
            tokens_input=tokens_input,
            subscribe=_subscribe,
        )


async def _subscribe(address: str) -> AsyncIterator[tuple[int, bytes]]:
    import zmq.asyncio

    with zmq.asyncio.Context() as context, context.socket(zmq.SUB) as socket:
        socket.linger = 0
        socket.subscribe(b"")
        socket.connect(address)
        while True:
            _topic, number, batch = await socket.recv_multipart()
            yield int.from_bytes(number, "big"), batch
