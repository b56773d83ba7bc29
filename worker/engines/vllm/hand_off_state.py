"""What the worker, its connector inside vLLM, and another worker's ticket say to each other."""

from typing import Any

import msgspec

from worker.engines.external.hand_off_state import decode_state

WORKER_PID_VARIABLE = "BATON_VLLM_WORKER_PID"
# A key of `kv_connector_extra_config`: the address on which the connector takes handshakes.
SIDE_CHANNEL_HOST = "baton_side_channel_host"
# Keys of `kv_transfer_params`. A guided request says how many of its last tokens are the reply so
# far, and its output says if the grammar did not accept them.
REPLY_TOKENS = "baton_reply_tokens"
GRAMMAR_BROKEN = "baton_grammar_broken"
# A key of `extra_args`: how many of the request's last tokens the penalties count as the reply.
PENALISED_TOKENS = "baton_penalised_tokens"


class _Needed(msgspec.Struct):
    """Without these, vLLM's core would crash on the request."""

    remote_block_ids: list[list[int]]
    remote_engine_id: str
    remote_request_id: str
    remote_host: str
    remote_port: int
    remote_num_tokens: int


def prefill_request_id(order_id: int) -> str:
    return f"{order_id:x}p"


def reading_params(state: bytes) -> dict[str, Any]:
    """The `kv_transfer_params` that fetch the KV which `state` describes. Raises TransferError."""

    def checked(fields: dict[str, Any]) -> dict[str, Any]:
        msgspec.convert(fields, _Needed)
        return fields

    return decode_state(state, checked)
