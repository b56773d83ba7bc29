"""Which of an engine's optional features an order needs."""

from protocol import worker_pb2 as pb


def required_features(order: pb.WorkOrder) -> dict[pb.Feature, str]:
    """Each feature needed, with the name of the request parameter that asks for it."""
    sampling = order.sampling
    required = {}
    if sampling.HasField("top_logprobs"):
        required[pb.FEATURE_LOGPROBS] = "logprobs"
    for penalty in ("presence_penalty", "frequency_penalty", "repetition_penalty"):
        if getattr(sampling, penalty):
            required[pb.FEATURE_PENALTIES] = penalty
    if sampling.logit_bias:
        required[pb.FEATURE_LOGIT_BIAS] = "logit_bias"
    if order.HasField("grammar"):
        required[pb.FEATURE_GRAMMAR] = "response_format"
    return required
