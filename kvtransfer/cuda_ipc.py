"""How UCX is set up to read the GPU memory of another worker on the same node.

UCX maps the peer's whole KV pool with CUDA IPC, and the driver frees that pool only when every
mapping of it is closed. UCX never empties its cache of mappings, which would keep a dead worker's
pool from its replacement, so the cache is turned off here. `NixlTransport` holds each peer's
mapping open itself, for as long as that peer lives.
"""

import os
from pathlib import Path


def configure_ucx() -> None:
    """Must come before UCX starts in a process that has a GPU, or in that process's parent."""
    # Otherwise UCX turns CUDA IPC reads off wherever it sees no NVLink: 0.5 GB/s, not 1,000.
    os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
    os.environ.setdefault("UCX_CUDA_IPC_CACHE", "n")


def ipc_scope() -> str:
    """Names this machine and PID namespace. UCX uses CUDA IPC only where both are the same."""
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot_id} {Path('/proc/self/ns/pid').readlink()}"
