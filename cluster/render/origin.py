"""What the machine that renders has: its Baton, its Ray, its hub token and the model."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from huggingface_hub import constants

from cluster.config.schema import Config
from cluster.render import weights


@dataclass(frozen=True)
class Origin:
    ray_version: str
    # A checkout, a wheel or a git+ URL.
    package: str | None = None
    hub_token_file: str | None = None
    weight_bytes: Callable[[Config], int | None] = weights.weight_bytes

    @classmethod
    def here(cls) -> "Origin":
        token_file = constants.HF_TOKEN_PATH
        has_token = Path(token_file).is_file()
        return cls(metadata.version("ray"), _own_package(), token_file if has_token else None)


def _own_package() -> str | None:
    root = Path(__file__).parents[2]
    if (root / "pyproject.toml").exists():
        return str(root)
    # Installers record here what they were given (PEP 610).
    record = json.loads(metadata.distribution("baton-serve").read_text("direct_url.json") or "{}")
    if "vcs_info" in record:
        return f"git+{record['url']}@{record['vcs_info']['commit_id']}"
    url = urlsplit(record.get("url", ""))
    return url2pathname(url.path) if url.scheme == "file" else None
