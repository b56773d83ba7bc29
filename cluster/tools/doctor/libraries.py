"""The installed libraries, and whether they suit each other. It imports none of them."""

import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec

from packaging.requirements import Requirement

from worker.engines.finding import Finding
from worker.engines.trtllm.preflight import INSTALL_HINT

_SHOWN = ("ray", "torch", "transformers", "numpy", "protobuf", "grpcio", "nixl", "tensorrt-llm")
# Whose requirements are checked, with the extra that Baton uses.
_REQUIRERS = {"baton-serve": "", "ray": "serve", "tensorrt-llm": ""}
_IMPORT_TIMEOUT_S = 300


def check_versions() -> Iterator[Finding]:
    found = ", ".join(f"{name} {version}" for name in _SHOWN if (version := _version(name)))
    yield Finding("ok", "libraries", f"Python {sys.version.split()[0]}, {found}")
    for requirer, extra in _REQUIRERS.items():
        for text in (metadata.requires(requirer) or ()) if _version(requirer) else ():
            needed = Requirement(text)
            if needed.marker and not needed.marker.evaluate({"extra": extra}):
                continue
            version = _version(needed.name)
            if version and not needed.specifier.contains(version, prereleases=True):
                # A warning, as NVIDIA's own images override some of their pins.
                yield Finding(
                    "warn",
                    "libraries",
                    f"{requirer} needs {needed.name}{needed.specifier}, and {version} is installed",
                    f"pip install '{needed.name}{needed.specifier}'; "
                    "beside TensorRT-LLM 1.2.1, the newest Ray that fits is 2.55.1",
                )


def check_trtllm() -> Iterator[Finding]:
    if find_spec("tensorrt_llm") is None:
        yield Finding("fail", "TensorRT-LLM", "it is not installed", INSTALL_HINT)
        return
    if fault := _import_fault():
        remedy = f"check the driver and OpenMPI, or {INSTALL_HINT}"
        yield Finding("fail", "TensorRT-LLM", f"it does not import: {fault}", remedy)
    else:
        yield Finding("ok", "TensorRT-LLM", "it imports")
    if wheels := [name for name in ("nixl-cu12", "nixl-cu13") if _version(name)]:
        yield Finding(
            "warn",
            "TensorRT-LLM",
            "NIXL's wheel brings a second UCX, which can crash the library's transfers",
            f"pip uninstall nixl {' '.join(wheels)}, unless a builtin pool needs it",
        )


def _import_fault() -> str | None:
    """In another process, as a broken install can crash or hang the one that imports it."""
    command = [sys.executable, "-c", "import tensorrt_llm.llmapi"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_IMPORT_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return f"no end after {_IMPORT_TIMEOUT_S} s"
    if done.returncode == 0:
        return None
    return done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
