"""Whether this machine's GPUs, and the links between them, suit the pools."""

import re
import subprocess
from collections.abc import Iterator, Sequence
from itertools import combinations

from cluster.hardware import Gpu
from worker.engines.external.checkpoint import CheckpointInfo
from worker.engines.finding import Finding
from worker.server import WorkerSpec

_GIB = 1 << 30
# The least compute capability for a precision, and the GPUs that first had it.
_PRECISIONS = {"nvfp4": (10.0, "Blackwell"), "fp8": (8.9, "Ada or Hopper"), "awq": (8.0, "Ampere")}


def describe_gpus(gpus: Sequence[Gpu]) -> Iterator[Finding]:
    if not gpus:
        yield Finding("ok", "GPUs", "none found; builtin and sim workers can use the CPU")
    for gpu in gpus:
        memory = f"{gpu.free_bytes / _GIB:.1f} of {gpu.total_bytes / _GIB:.1f} GiB free"
        yield Finding("ok", f"GPU {gpu.index}", f"{gpu.name}, {memory}")


def check_nvlink(spec: WorkerSpec, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    degree = spec.engine.pool.tensor_parallel
    if not 1 < degree <= len(gpus):
        return
    topic = f"pools.{spec.pool_name}"
    linked = _nvlinked_pairs(_nvidia_smi("topo", "-m"))
    # Ray gives a worker any of the free GPUs, so every pair matters.
    pairs = combinations(sorted(gpu.index for gpu in gpus), 2)
    if (unlinked := next((pair for pair in pairs if pair not in linked), None)) is None:
        yield Finding("ok", topic, f"NVLink joins all GPUs, as tensor_parallel {degree} wants")
        return
    yield Finding(
        "warn",
        topic,
        f"no NVLink shows between GPUs {unlinked[0]} and {unlinked[1]}, "
        f"so tensor_parallel {degree} may reduce every layer over PCIe",
        "use pipeline_parallel instead, or limit CUDA_VISIBLE_DEVICES to GPUs that are linked",
    )


def check_precision(
    spec: WorkerSpec, checkpoint: CheckpointInfo, gpus: Sequence[Gpu]
) -> Iterator[Finding]:
    listing = _nvidia_smi("--query-gpu=index,compute_cap", "--format=csv,noheader")
    stated = {int(index): float(cc) for index, cc in re.findall(r"(\d+), (\d+\.\d+)", listing)}
    capabilities = [stated[gpu.index] for gpu in gpus if gpu.index in stated]
    for part, precision in (
        ("weights", checkpoint.quantisation),
        ("KV", checkpoint.kv_dtype(spec.engine)),
    ):
        needs = [need for name, need in _PRECISIONS.items() if name in precision]
        if needs and capabilities and min(capabilities) < needs[0][0]:
            yield Finding(
                "fail",
                f"pools.{spec.pool_name}",
                f"{part} in {precision} on a GPU of compute capability {min(capabilities)}",
                f"use {needs[0][1]} GPUs or newer, or another checkpoint or kv_dtype",
            )


def _nvlinked_pairs(matrix: str) -> set[tuple[int, int]]:
    """Each row names a GPU, then its link to every GPU in order: NV18, say, or PIX or SYS."""
    pairs = set()
    for row, links in re.findall(r"^GPU(\d+)\s+(.*)$", matrix, re.MULTILINE):
        for column, link in enumerate(links.split()):
            if re.fullmatch(r"NV\d+", link):
                pairs.add((int(row), column))
    return pairs


def _nvidia_smi(*arguments: str) -> str:
    try:
        command = ["nvidia-smi", *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
