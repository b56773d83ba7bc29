"""One entry of the `models` section. A key that is left out has the top-level value."""

import hashlib
import re
from typing import Any, Literal

from protocol.settings import PositiveFloat, PositiveInt, Settings
from router.settings import Policy, SloSettings, Split
from worker.engines.sim.settings import SimSettings
from worker.settings import Dtype, PoolSettings, Quantization, Weights

MAX_POOL_NAME_CHARS = 40
# These sections are merged with the top-level ones key by key. The others replace them.
MERGED_SECTIONS = ("slo", "router", "api")
# A revision is a commit of one repository, so a model that names its own does not inherit it.
REVISION_KEYS = {"model": "revision", "tokenizer": "tokenizer_revision"}


class ModelRouterSettings(Settings, frozen=True):
    """The keys of `router` that may differ between models."""

    policy: Policy | None = None
    split: Split | None = None
    max_wait_s: PositiveFloat | None = None
    resume_wait_s: PositiveFloat | None = None
    wake_timeout_s: PositiveFloat | None = None


class ModelApiSettings(Settings, frozen=True):
    """The keys of `api` that may differ between models."""

    model_aliases: tuple[str, ...] | None = None
    tool_format: str | None = None
    reasoning: str | None = None
    response_template: dict[str, Any] | None = None
    sampling_defaults: Literal["model", "openai"] | None = None


class ModelSettings(Settings, frozen=True):
    model: str | None = None
    revision: str | None = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    chat_template: str | None = None
    trusted_keys: tuple[str, ...] | None = None
    engine: str | None = None
    dtype: Dtype | None = None
    quantization: Quantization | None = None
    weights: Weights | None = None
    max_context_tokens: PositiveInt | None = None
    block_tokens: int | None = None
    slo: SloSettings | None = None
    router: ModelRouterSettings | None = None
    api: ModelApiSettings | None = None
    pools: dict[str, PoolSettings] | None = None
    sim: SimSettings | None = None


def given_keys(section: Settings) -> dict[str, Any]:
    values = {key: getattr(section, key) for key in section.__struct_fields__}
    return {key: value for key, value in values.items() if value is not None}


def qualified_pool_name(model_name: str, pool_name: str) -> str:
    """The name of a model's pool in the whole cluster, such as `chat-decode`."""
    prefix = re.sub(r"[^A-Za-z0-9_]+", "-", model_name).strip("-_")
    name = f"{prefix}-{pool_name}"
    if prefix and len(name) <= MAX_POOL_NAME_CHARS:
        return name
    digest = hashlib.sha256(f"{model_name} {pool_name}".encode()).hexdigest()[:6]
    ending = f"{digest}-{pool_name[:16]}"
    return f"{prefix[: MAX_POOL_NAME_CHARS - len(ending) - 1]}-{ending}".lstrip("-")
