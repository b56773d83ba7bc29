"""Why a request cannot be served, in words for its client."""

from protocol.errors import RequestError
from protocol.features import required_features
from router.dispatch.request_state import RequestState
from router.fleet.fleet import Fleet

_LONGEST_RETRY_S = 60


def overloaded(wait_s: float = 1) -> RequestError:
    return RequestError(
        "the cluster is overloaded; try again later",
        status=429,
        code="overloaded",
        retry_after_s=min(wait_s, _LONGEST_RETRY_S),
    )


def worker_failed(cause: str) -> RequestError:
    return RequestError(f"the request failed: {cause}", status=503, code="worker_failed")


def internal_error() -> RequestError:
    return RequestError("internal error", status=500)


def barred() -> RequestError:
    message = "this request is temporarily blocked, because a worker went down each time it ran"
    return RequestError(message, status=422, code="request_barred")


def too_long(prompt_tokens: int | str, max_tokens: int, context_tokens: int) -> RequestError:
    reply = f" and max_tokens is {max_tokens}" if max_tokens else ", which leaves none for a reply"
    return RequestError(
        # Clients such as LiteLLM know this error by its first words.
        f"This model's maximum context length is {context_tokens} tokens, "
        f"but the prompt has {prompt_tokens}{reply}",
        code="context_length_exceeded",
    )


def explain_unplaceable(request: RequestState, fleet: Fleet, context_tokens: int) -> RequestError:
    order, workers = request.template, [group.hello for group in fleet.groups.values()]
    if workers:
        for feature, parameter in required_features(order).items():
            if not any(feature in worker.features for worker in workers):
                message = f"the {workers[0].layout.engine} engine does not support {parameter}"
                return RequestError(message, param=parameter, code="unsupported_parameter")
        if order.prompt_tokens + order.sampling.max_tokens > context_tokens:
            max_tokens = 0 if request.is_open_ended else order.sampling.max_tokens
            return too_long(order.prompt_tokens, max_tokens, context_tokens)
    message = "no worker is ready for this request" if workers else fleet.explain_unready()
    return RequestError(message, status=503, code="not_ready")
