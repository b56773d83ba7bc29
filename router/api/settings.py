"""The `api` section of the configuration file."""

from typing import Annotated

from msgspec import Meta

from protocol.settings import PositiveFloat, PositiveInt, Settings
from router.text.dialects import ReasoningName, ToolFormatName


class ApiSettings(Settings, frozen=True):
    # Other names that clients use for the model, such as Triton's `ensemble`.
    model_aliases: tuple[str, ...] = ()
    tool_format: ToolFormatName = "auto"
    reasoning: ReasoningName = "auto"
    # How long a client may take to send its body, or leave a reply unread.
    client_timeout_s: PositiveFloat = 60
    # How far a stream may run ahead of its client, once the sockets between them are full.
    max_unread_tokens: PositiveInt = 65536
    # For the tokens of prompts' beginnings, on each router. Tenants get equal shares.
    prompt_cache_mib: Annotated[float, Meta(ge=0, le=1 << 20)] = 128
    # For the prompts, grammars and other options of the requests under way, on each router.
    request_memory_mib: Annotated[float, Meta(ge=1, le=1 << 20)] = 512
    access_log: bool = False
    metrics_need_admin: bool = False
