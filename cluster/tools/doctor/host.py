"""The limits that containers and shells commonly set too low."""

import resource
import shutil

from router.http.open_files import LEAST_OPEN_FILES, RAISE_HARD_LIMIT
from worker.engines.finding import Finding

_GIB = 1 << 30
# Docker's default is 64 MiB, in which NCCL cannot connect one worker's GPUs.
_LEAST_SHM_BYTES = _GIB


def check_shared_memory(*, multi_gpu: bool) -> Finding:
    remedy = "run the container with --ipc=host or --shm-size=8g; on Kubernetes, mount an emptyDir "
    remedy += "with medium: Memory at /dev/shm"
    try:
        free_bytes = shutil.disk_usage("/dev/shm").free
    except OSError:
        free_bytes = 0
    detail = f"{free_bytes / _GIB:.2f} GiB free"
    if free_bytes >= _LEAST_SHM_BYTES:
        return Finding("ok", "/dev/shm", detail)
    return Finding("fail" if multi_gpu else "warn", "/dev/shm", f"only {detail}", remedy)


def check_open_files() -> Finding:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= LEAST_OPEN_FILES:
        return Finding("ok", "open files", f"the limit is {soft}")
    remedy = RAISE_HARD_LIMIT
    if hard == resource.RLIM_INFINITY or hard >= LEAST_OPEN_FILES:
        remedy = f"run `ulimit -n {hard if 0 < hard < 65536 else 65536}` first"
    return Finding(
        "warn", "open files", f"the limit of {soft} allows few concurrent requests", remedy
    )


def check_locked_memory() -> Finding:
    soft, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if soft == resource.RLIM_INFINITY:
        return Finding("ok", "locked memory", "unlimited")
    return Finding(
        "warn",
        "locked memory",
        f"a limit of {soft >> 20} MiB keeps RDMA from registering KV memory",
        "run `ulimit -l unlimited` first, or the container with --ulimit memlock=-1",
    )
