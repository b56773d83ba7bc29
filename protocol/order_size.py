"""How much memory an order takes in a router or a worker."""

from protocol.worker_pb2 import WorkOrder

# Its id, and its share of the block keys and of the tables that hold them.
TOKEN_MEMORY_BYTES = 8
# The objects that follow an order's progress.
_STATE_BYTES = 4096
# An entry of protobuf's hash table, which is several times its size on the wire.
_LOGIT_BIAS_BYTES = 64


def order_memory_bytes(order: WorkOrder) -> int:
    """An estimate. Each of a request's choices has a copy of all that is counted here."""
    size_bytes = _STATE_BYTES + TOKEN_MEMORY_BYTES * order.prompt_tokens
    if order.HasField("grammar"):
        size_bytes += order.grammar.ByteSize()
    return size_bytes + _LOGIT_BIAS_BYTES * len(order.sampling.logit_bias)
