"""Looks up Ray's private names, so that a release which lacks one gives a clear error."""

import pkgutil
from importlib.metadata import version
from typing import Any

from protocol.errors import SetupError


def require(name: str, purpose: str) -> Any:
    """`name` is `module` or `module:attribute`. `purpose` completes "Baton cannot ..."."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise unsupported_ray(f"{name.replace(':', '.')} is missing", purpose) from None


def unsupported_ray(difference: str, purpose: str) -> SetupError:
    return SetupError(
        f"Baton cannot {purpose} with Ray {version('ray')}, because {difference}. "
        "Install a release of Ray from 2.55.1 to 2.61"
    )
