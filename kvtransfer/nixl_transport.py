"""One-sided reads of a peer's blocks over NIXL."""

import asyncio
import ctypes
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvtransfer.cuda_ipc import configure_ucx, ipc_scope
from kvtransfer.errors import TransferError
from kvtransfer.memory import BlockMemory, merge_runs
from kvtransfer.settings import DEFAULT_BACKEND, Backend
from protocol.logs import log
from protocol.transfer_pb2 import NixlRegion

T = TypeVar("T")

# With NIXL's default of 0 its progress thread spins a whole core, and is no faster.
_PROGRESS_DELAY_US = 100_000
# A GPU copy ends sooner than the event loop's shortest sleep, so the thread polls this long
# itself before it lets other reads have their turn.
_POLL_TURN_S = 0.002
# A read this old has a peer in trouble, and is not worth a busy thread.
_STALLED_AFTER_S = 1.0
_STALLED_POLL_S = 0.02
_BACKEND_NEEDS = {
    "UCX": "Check the UCX_TLS and UCX_NET_DEVICES variables, or reinstall nixl",
    "LIBFABRIC": (
        "It needs an EFA device, NVIDIA's driver, and the libfabric and hwloc libraries on the "
        "library path (AWS's EFA installer provides libfabric). With NIXL_LOG_LEVEL=INFO, NIXL "
        "names the library that is missing or too old"
    ),
}


@dataclass(frozen=True)
class RemoteMemory:
    agent_name: str
    region: NixlRegion


class NixlTransport:
    """The agent is not thread-safe, and its calls can block: one thread makes them all."""

    def __init__(self, worker_id: str, memory: BlockMemory, backend: Backend) -> None:
        self._worker_id = worker_id
        self._memory = memory
        self._backend = backend
        self._ipc_scope = ipc_scope() if memory.gpu_index is not None and backend == "UCX" else ""
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="nixl")
        self._users_by_agent: Counter[str] = Counter()
        # None where NIXL could make no view.
        self._views_by_agent: dict[str, int | None] = {}
        self._nixl: Any = None
        self._agent: Any = None

    async def open(self) -> NixlRegion:
        """Register our memory, and return what a peer needs to read it."""
        return await self._call(self._open)

    async def connect(self, region: NixlRegion) -> RemoteMemory:
        if (theirs := region.backend or DEFAULT_BACKEND) != self._backend:
            raise TransferError(
                f"transfer.backend is {self._backend} on this worker and {theirs} on the other"
            )
        return await self._call(lambda: self._connect(region))

    async def disconnect(self, remote: RemoteMemory) -> None:
        """Forget the peer's metadata and mappings, once no read needs them."""
        await self._call(lambda: self._drop_user(remote.agent_name))

    async def read(self, remote: RemoteMemory, source: Sequence[int], into: Sequence[int]) -> float:
        """Copy blocks, and return the seconds it took. Never cancel this: until it ends, by
        returning or raising, NIXL may write to `into`."""
        request = _Request(remote, merge_runs(source, into))
        try:
            await self._call(lambda: self._post(request))
            while request.seconds is None:
                if time.perf_counter() - request.started_s > _STALLED_AFTER_S:
                    await asyncio.sleep(_STALLED_POLL_S)
                await self._call(lambda: self._poll(request))
            return request.seconds
        finally:
            # Not awaited: the reader has no need to wait for tidying.
            self._thread.submit(self._finish, request)

    async def close(self) -> None:
        await self._call(self._close)
        self._thread.shutdown(wait=False)

    async def _call(self, function: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, function)
        except TransferError:
            raise
        except Exception as error:  # NIXL's exceptions share no base class
            raise TransferError(f"NIXL: {type(error).__name__}: {error}") from error

    def _open(self) -> NixlRegion:
        memory = self._memory
        if memory.gpu_index is not None:
            _prepare_for_gpu(memory.gpu_index)
        os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
        # Over a cut link, a read would hold its blocks for the kernel's 15 minutes of retries.
        os.environ.setdefault("UCX_TCP_USER_TIMEOUT", "30s")
        _load_system_libnl()
        # The bindings, because the Python wrapper has no way to set the progress delay.
        from nixl import _bindings as nixl

        config = nixl.nixlAgentConfig()
        # Without the holder's progress thread, a read of host memory never finishes.
        config.useProgThread = True
        config.pthrDelay = _PROGRESS_DELAY_US
        self._nixl, self._agent = nixl, nixl.nixlAgent(self._worker_id, config)
        self._create_backend()
        whole = (memory.address, memory.total_blocks * memory.block_bytes, memory.gpu_index or 0)
        self._agent.registerMem(nixl.nixlRegDList(self._segment(memory.gpu_index), [(*whole, "")]))
        return NixlRegion(
            agent_metadata=self._agent.getLocalMD(),
            address=memory.address,
            gpu_index=memory.gpu_index,
            backend=self._backend,
            cuda_ipc_scope=self._ipc_scope,
        )

    def _close(self) -> None:
        for agent_name in list(self._views_by_agent):
            self._release_mapping(agent_name)
        self._agent = None

    def _create_backend(self) -> None:
        try:
            self._agent.createBackend(self._backend, {})
        except Exception as error:  # NIXL gives only a status code, such as NIXL_ERR_NOT_FOUND
            raise TransferError(
                f"NIXL could not start its {self._backend} backend ({error}). "
                f"{_BACKEND_NEEDS[self._backend]}"
            ) from error

    def _connect(self, region: NixlRegion) -> RemoteMemory:
        name = self._agent.loadRemoteMD(region.agent_metadata)
        name = name.decode() if isinstance(name, bytes) else name
        self._users_by_agent[name] += 1
        return RemoteMemory(name, region)

    def _drop_user(self, agent_name: str) -> None:
        self._users_by_agent[agent_name] -= 1
        if not self._users_by_agent[agent_name]:
            del self._users_by_agent[agent_name]
            self._release_mapping(agent_name)
            self._agent.invalidateRemoteMD(agent_name)

    def _hold_mapping(self, remote: RemoteMemory) -> None:
        """Keep the peer's pool mapped between reads, by holding a NIXL memory view of it.

        Otherwise UCX unmaps the pool after every read, and unmapping waits for all of this GPU's
        running work. Call this only after a read has succeeded: NIXL waits without a deadline for
        a peer that it is not yet connected to.
        """
        name, region = remote.agent_name, remote.region
        is_near = self._ipc_scope and region.cuda_ipc_scope == self._ipc_scope
        if not is_near or name in self._views_by_agent:
            return
        # A view of any part maps the whole allocation.
        first_block = (region.address, self._memory.block_bytes, region.gpu_index, name)
        try:
            blocks = self._nixl.nixlRemoteDList(self._nixl.VRAM_SEG, [first_block])
            self._views_by_agent[name] = self._agent.prepMemView(blocks)
        except Exception as error:  # NIXL's exceptions share no base class
            self._views_by_agent[name] = None
            log.warning(
                "Worker %s is on this node, but NIXL cannot keep its KV pool mapped (%s), so "
                "transfers from it may be slow. Run baton doctor to check the link between GPUs.",
                *(name, error),
            )

    def _release_mapping(self, agent_name: str) -> None:
        if (view := self._views_by_agent.pop(agent_name, None)) is not None:
            self._agent.releaseMemView(view)

    def _post(self, request: "_Request") -> None:
        request.started_s = time.perf_counter()
        name, region = request.remote.agent_name, request.remote.region
        self._users_by_agent[name] += 1
        source, into, lengths = request.runs.T
        remote_gpu = region.gpu_index if region.HasField("gpu_index") else None
        request.handle = self._agent.createXferReq(
            self._nixl.NIXL_READ,
            self._descriptors(self._memory.address, self._memory.gpu_index, into, lengths),
            self._descriptors(region.address, remote_gpu, source, lengths),
            name,
        )
        self._agent.postXferReq(request.handle)
        self._poll(request)

    def _poll(self, request: "_Request") -> None:
        turn_ends_s = time.perf_counter() + _POLL_TURN_S
        # A failed transfer raises.
        while self._agent.getXferStatus(request.handle) != self._nixl.NIXL_SUCCESS:
            if time.perf_counter() > turn_ends_s:
                return
            os.sched_yield()
        request.seconds = time.perf_counter() - request.started_s

    def _finish(self, request: "_Request") -> None:
        try:
            if request.handle is not None:
                self._agent.releaseXferReq(request.handle)
            if request.seconds is not None:
                self._hold_mapping(request.remote)
        finally:
            self._drop_user(request.remote.agent_name)

    def _descriptors(
        self,
        address: int,
        gpu_index: int | None,
        first_blocks: NDArray[np.uint64],
        lengths: NDArray[np.uint64],
    ) -> Any:
        block_bytes = np.uint64(self._memory.block_bytes)
        rows = np.full((len(lengths), 3), gpu_index or 0, dtype=np.uint64)
        rows[:, 0] = np.uint64(address) + first_blocks * block_bytes
        rows[:, 1] = lengths * block_bytes
        return self._nixl.nixlXferDList(self._segment(gpu_index), rows)

    def _segment(self, gpu_index: int | None) -> Any:
        return self._nixl.DRAM_SEG if gpu_index is None else self._nixl.VRAM_SEG


@dataclass
class _Request:
    remote: RemoteMemory
    runs: NDArray[np.uint64]
    started_s: float = 0
    handle: int | None = None
    seconds: float | None = None


def _load_system_libnl() -> None:
    """Otherwise the process crashes as it exits, on a host with the RDMA libraries installed.

    NIXL's wheel has its own copy of libnl, and UCX's EFA module pulls in the system's. If that one
    is loaded second, it binds to the wheel's symbols, and both then free the same tables.
    """
    with suppress(OSError):
        ctypes.CDLL("libnl-route-3.so.200")


def _prepare_for_gpu(gpu_index: int) -> None:
    import torch

    configure_ucx()
    # UCX uses the calling thread's CUDA context, and a new thread has none.
    torch.cuda.synchronize(gpu_index)
    torch.cuda.set_device(gpu_index)
