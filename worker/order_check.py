"""Rejects any order that could crash an engine, even if the router accepted it."""

import math

import numpy as np

from protocol.features import required_features
from protocol.tokens import TOKEN_BYTES
from protocol.worker_pb2 import WorkOrder
from worker.engines.interface import EngineInfo


def order_fault(order: WorkOrder, info: EngineInfo) -> str | None:
    """What is wrong with the order, in words fit for a client; None if the engine can take it."""
    sampling, packed = order.sampling, order.packed_tokens
    tokens = np.frombuffer(packed, np.uint32, len(packed) // TOKEN_BYTES)
    generated_tokens = len(tokens) - order.prompt_tokens
    if order.prompt_tokens < 1 or generated_tokens < 0 or len(packed) % TOKEN_BYTES:
        return "the prompt is empty or incomplete"
    if generated_tokens + order.awaits_kv >= sampling.max_tokens:
        return "max_tokens leaves nothing to generate"
    length = len(tokens) + 1 if order.prefill_only else order.prompt_tokens + sampling.max_tokens
    if length > info.max_context_tokens:
        return f"{length} tokens exceed this worker's context of {info.max_context_tokens} tokens"
    if max([int(tokens.max()), *sampling.stop_token_ids, *sampling.logit_bias]) >= info.vocab_size:
        return f"a token id is outside the vocabulary of {info.vocab_size}"
    if not (0 <= sampling.temperature < math.inf and 0 <= sampling.top_p <= 1):
        return "temperature or top_p is out of range"
    if not (0 <= sampling.min_p <= 1 and math.isfinite(order.due_in_ms)):
        return "min_p or the deadline is out of range"
    if order.awaits_kv and (order.prefill_only or order.ticket):
        return "an order that awaits a `KvReady` cannot be prefill-only or have a ticket"
    if order.adapter and order.adapter not in info.adapters:
        return "this worker does not serve the requested LoRA adapter"
    for feature, parameter in required_features(order).items():
        if feature not in info.features:
            return f"the {info.layout.engine} engine does not support {parameter}"
    return None
