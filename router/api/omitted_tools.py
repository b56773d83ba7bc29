"""Tools that only an API's own vendor can run or describe, such as web search.

Agents offer them as a matter of course. They are left out of the prompt, and a header says so.
"""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta

from protocol.errors import RequestError
from router.generation.errors import unsupported

# It goes into a header. Without the look-ahead, `$` would allow a line break at the end.
ToolType = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]+$(?!\n)", max_length=64)]
# Proxies limit the size of a response's headers.
_MAX_NAMED_TYPES = 32


def omitted_tools_headers(types: Iterable[str]) -> tuple[tuple[bytes, bytes], ...]:
    named = list(dict.fromkeys(types))[:_MAX_NAMED_TYPES]
    return ((b"x-baton-omitted-tools", ", ".join(named).encode()),) if named else ()


def cannot_force(tool_type: str) -> RequestError:
    return unsupported(
        "tool_choice", f" for a tool of type {tool_type}, which this server does not provide"
    )
