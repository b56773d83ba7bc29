"""The installed libraries, and whether they suit each other. It imports none of them."""

import sys
from collections.abc import Iterator
from importlib import metadata

from packaging.requirements import Requirement

from worker.engines.finding import Finding
from worker.engines.registry import all_engines

_SHOWN = ("ray", "torch", "transformers", "numpy", "protobuf", "grpcio", "nixl")
# Whose requirements are checked, with the extra that Baton uses.
_REQUIRERS = {"baton-serve": "", "ray": "serve"}


def list_engines() -> Finding:
    installed, missing = [], []
    for engine in sorted(all_engines(), key=lambda each: each.name):
        if not engine.is_installed():
            missing.append(engine.name)
        elif library := engine.dependency:
            version = _version(library.distribution) or "of an unknown version"
            installed.append(f"{engine.name} ({library.title} {version})")
        else:
            installed.append(engine.name)
    detail = f"installed: {', '.join(installed)}"
    if missing:
        detail += f"; not installed: {', '.join(missing)}"
    return Finding("ok", "engines", detail)


def check_versions() -> Iterator[Finding]:
    dependencies = [engine.dependency for engine in all_engines() if engine.dependency]
    installed = [each for each in dependencies if _version(each.distribution)]
    requirers = _REQUIRERS | {each.distribution: "" for each in installed}
    hints = "".join(f"; {each.version_hint}" for each in installed if each.version_hint)
    shown = (*_SHOWN, *(each.distribution for each in installed))
    found = ", ".join(f"{name} {version}" for name in shown if (version := _version(name)))
    yield Finding("ok", "libraries", f"Python {sys.version.split()[0]}, {found}")
    for requirer, extra in requirers.items():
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
                    f"pip install '{needed.name}{needed.specifier}'{hints}",
                )


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
