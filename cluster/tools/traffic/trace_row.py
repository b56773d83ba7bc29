"""One request of a trace, in the terms of Mooncake's format."""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from cluster.tools.traffic.workloads import MAX_TOKENS

TimeUnit = Literal["s", "ms", "us", "ns"]


class Row(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e19)]
    input_length: Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
    hash_ids: list[int | str] | None = None
    # Of any type, since it matters only to a configuration with `models`.
    model: Any = None
    # Only Bailian's format has this key.
    parent_chat_id: Any = None


class NumberedRow(NamedTuple):
    line: int
    row: Row
    # None if the format does not settle it.
    unit: TimeUnit | None
    # Whether the timestamp was written as a date, whose unit no flag can change.
    is_dated: bool = False
