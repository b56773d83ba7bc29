"""What this machine has, found without importing torch or starting Ray."""

import os
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_MIB = 1 << 20


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    total_bytes: int
    free_bytes: int
    compute_capability: tuple[int, int] | None = None


def local_gpus() -> list[Gpu]:
    """The NVIDIA GPUs that CUDA_VISIBLE_DEVICES leaves to this process."""
    query = "--query-gpu=index,uuid,name,memory.total,memory.free,compute_cap"
    try:
        listing = subprocess.run(
            ["nvidia-smi", query, "--format=csv,noheader,nounits"],
            capture_output=True,
            text=True,
            timeout=30,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    wanted = None if visible is None else [each.strip() for each in visible.split(",")]
    gpus = []
    for line in listing.splitlines():
        index, uuid, name, total, free, capability = (field.strip() for field in line.split(","))
        if wanted is None or any(
            w == index or (w[:4] == "GPU-" and uuid.startswith(w)) for w in wanted
        ):
            sizes = _gpu_bytes(total), _gpu_bytes(free)
            gpus.append(Gpu(int(index), name, *sizes, _compute_capability(capability)))
    return gpus


def available_host_bytes() -> int:
    """Memory that can be had without swapping, within the container's limit if there is one."""
    available = psutil.virtual_memory().available
    # The file holds "max" where there is no limit.
    with suppress(OSError, ValueError):
        available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return available


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def _compute_capability(text: str) -> tuple[int, int] | None:
    # nvidia-smi prints "[N/A]" for whatever it cannot read.
    major, _, minor = text.partition(".")
    return (int(major), int(minor)) if minor else None


def _gpu_bytes(mebibytes: str) -> int:
    # A GPU that shares the host's memory reports none of its own.
    return int(mebibytes) * _MIB if mebibytes.isdecimal() else available_host_bytes()
