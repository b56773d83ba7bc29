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
    if sampling.prompt_logprobs:
        required[pb.FEATURE_PROMPT_LOGPROBS] = "echo"
    # Neither matters to a greedy draw.
    if sampling.temperature and sampling.top_k != 1:
        if sampling.seeded:
            required[pb.FEATURE_SEED] = "seed"
        if sampling.min_p:
            required[pb.FEATURE_MIN_P] = "min_p"
    if order.HasField("grammar"):
        required[pb.FEATURE_GRAMMAR] = "response_format"
        if order.grammar.HasField("lark"):
            required[pb.FEATURE_LARK] = "tool_choice"
    return required
