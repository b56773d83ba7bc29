"""What the worker, its connector inside vLLM, and another worker's ticket say to each other."""

from typing import Any

import msgspec

from kvtransfer.errors import TransferError

WORKER_PID_VARIABLE = "BATON_VLLM_WORKER_PID"
# A key of `kv_connector_extra_config`: the address on which the connector takes handshakes.
SIDE_CHANNEL_HOST = "baton_side_channel_host"
# Keys of `kv_transfer_params`. A guided request says how many of its last tokens are the reply so
# far, and its output says if the grammar did not accept them.
REPLY_TOKENS = "baton_reply_tokens"
GRAMMAR_BROKEN = "baton_grammar_broken"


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


def encode_state(params: dict[str, Any]) -> bytes:
    """Every field, so that one that a later release adds is carried too."""
    return msgspec.msgpack.encode(params)


def decode_state(state: bytes) -> dict[str, Any]:
    """The `kv_transfer_params` that fetch the KV which `state` describes. Raises TransferError."""
    try:
        msgspec.msgpack.decode(state, type=_Needed)
        return msgspec.msgpack.decode(state, type=dict[str, Any])
    except msgspec.DecodeError:
        raise TransferError("the ticket's hand-off state is malformed") from None
