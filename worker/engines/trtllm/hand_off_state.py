"""The library's `DisaggregatedParams` for each side of a hand-off."""

import dataclasses
from typing import Any

from worker.engines.external.hand_off_state import decode_state, encode_state
from worker.engines.trtllm.library import Library


def context_params(library: Library, order_id: int) -> Any:
    values: dict[str, Any] = {"request_type": "context_only"}
    if "disagg_request_id" in library.hand_off_fields:
        # Order ids are drawn from the range that the library keeps for this.
        values["disagg_request_id"] = order_id
    return library.api.DisaggregatedParams(**values)


def state_of(params: Any) -> bytes:
    """Takes the parameters in a context-only request's output. Raises TransferError."""
    return encode_state(
        {each.name: getattr(params, each.name) for each in dataclasses.fields(params)}
    )


def generation_params(library: Library, state: bytes) -> Any:
    """The parameters that fetch the KV which `state` describes. Raises TransferError."""

    def build(fields: dict[str, Any]) -> Any:
        if fields.get("schedule_style") is not None:
            fields["schedule_style"] = library.api.DisaggScheduleStyle(fields["schedule_style"])
        if fields.get("first_gen_log_probs"):
            fields["first_gen_log_probs"] = [
                {token: library.logprob(each["logprob"], each["rank"]) for token, each in entries}
                for entries in map(dict.items, fields["first_gen_log_probs"])
            ]
        return library.api.DisaggregatedParams(**fields | {"request_type": "generation_only"})

    return decode_state(state, build)
