"""Whether this machine's GPUs, and the links between them, suit the pools."""

import re
import subprocess
from collections.abc import Collection, Iterator
from itertools import combinations

from worker.engines.external.checkpoint import CheckpointInfo
from worker.engines.finding import Finding
from worker.settings import EngineSpec

# The least compute capability for a precision, and the GPUs that first had it.
_PRECISIONS = {"nvfp4": (10.0, "Blackwell"), "fp8": (8.9, "Ada or Hopper"), "awq": (8.0, "Ampere")}


def check_nvlink(topic: str, spec: EngineSpec, gpu_indices: Collection[int]) -> Iterator[Finding]:
    degree = spec.pool.tensor_parallel
    if not 1 < degree <= len(gpu_indices):
        return
    linked = _nvlinked_pairs(_nvidia_smi("topo", "-m"))
    # Ray gives a worker any of the free GPUs, so every pair matters.
    pairs = combinations(sorted(gpu_indices), 2)
    if (unlinked := next((pair for pair in pairs if pair not in linked), None)) is None:
        yield Finding(
            "ok", topic, f"NVLink connects all GPUs, which suits tensor_parallel {degree}"
        )
        return
    yield Finding(
        "warn",
        topic,
        f"there is no NVLink between GPUs {unlinked[0]} and {unlinked[1]}, "
        f"so tensor_parallel {degree} may run every all-reduce over PCIe",
        "use pipeline_parallel instead, or limit CUDA_VISIBLE_DEVICES to GPUs that are linked",
    )


def check_precision(
    topic: str, spec: EngineSpec, checkpoint: CheckpointInfo, gpu_indices: Collection[int]
) -> Iterator[Finding]:
    listing = _nvidia_smi("--query-gpu=index,compute_cap", "--format=csv,noheader")
    stated = {int(index): float(cc) for index, cc in re.findall(r"(\d+), (\d+\.\d+)", listing)}
    capabilities = [stated[index] for index in gpu_indices if index in stated]
    for part, precision in (
        ("weights", checkpoint.quantisation),
        ("KV", checkpoint.kv_dtype(spec)),
    ):
        needs = [need for name, need in _PRECISIONS.items() if name in precision]
        if needs and capabilities and min(capabilities) < needs[0][0]:
            yield Finding(
                "fail",
                topic,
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
