"""The library's `DisaggregatedParams` as the bytes in a ticket: MessagePack, never pickle."""

import dataclasses
from typing import Any

import msgspec

from kvtransfer.errors import TransferError
from worker.engines.trtllm.library import Library


def context_params(library: Library, order_id: int) -> Any:
    values: dict[str, Any] = {"request_type": "context_only"}
    if "disagg_request_id" in library.hand_off_fields:
        # Order ids are drawn from the range that the library keeps for this.
        values["disagg_request_id"] = order_id
    return library.api.DisaggregatedParams(**values)


def encode_state(params: Any) -> bytes:
    """Every field, so that one that a later release adds is carried too."""
    fields = {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    try:
        return msgspec.msgpack.encode(fields)
    except (TypeError, OverflowError) as error:
        raise TransferError(f"the hand-off state cannot be encoded: {error}") from None


def generation_params(library: Library, state: bytes) -> Any:
    """The parameters that fetch the KV which `state` describes. Raises TransferError."""
    try:
        fields = msgspec.msgpack.decode(state, type=dict[str, Any])
        if fields.get("schedule_style") is not None:
            fields["schedule_style"] = library.api.DisaggScheduleStyle(fields["schedule_style"])
        if fields.get("first_gen_log_probs"):
            fields["first_gen_log_probs"] = [
                {token: library.logprob(each["logprob"], each["rank"]) for token, each in entries}
                for entries in map(dict.items, fields["first_gen_log_probs"])
            ]
        return library.api.DisaggregatedParams(**fields | {"request_type": "generation_only"})
    except (msgspec.DecodeError, AttributeError, KeyError, TypeError, ValueError):
        raise TransferError("the ticket's hand-off state is malformed") from None
