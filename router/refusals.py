"""Why a request cannot be served, in words for its client."""

from collections.abc import Sequence

from protocol.errors import RequestError
from protocol.features import required_features
from protocol.worker_pb2 import WorkOrder
from router.placement import Need
from router.worker_view import WorkerView


def overloaded() -> RequestError:
    return RequestError("every worker's queue is full; try again", status=429, code="overloaded")


def too_long(prompt_tokens: int | str, max_tokens: int, context_tokens: int) -> RequestError:
    reply = f" and max_tokens is {max_tokens}" if max_tokens else ", which leaves none for a reply"
    return RequestError(
        f"the model's context is {context_tokens} tokens, "
        f"but the prompt has {prompt_tokens}{reply}",
        code="context_length_exceeded",
    )


def explain_unplaceable(
    order: WorkOrder, need: Need, workers: Sequence[WorkerView]
) -> RequestError:
    if workers:
        for feature, parameter in required_features(order).items():
            if not any(feature in worker.hello.features for worker in workers):
                engine = workers[0].hello.layout.engine
                message = f"the {engine} engine does not support {parameter}"
                return RequestError(message, param=parameter, code="unsupported_parameter")
        context_tokens = max(worker.hello.max_context_tokens for worker in workers)
        if need.context_tokens > context_tokens:
            return too_long(order.prompt_tokens, order.sampling.max_tokens, context_tokens)
    return RequestError("no worker is ready for this request", status=503, code="not_ready")
