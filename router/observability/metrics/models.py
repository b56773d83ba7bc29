"""The metrics that exist only when the configuration has `models`. The caller labels them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

from prometheus_client.core import Metric

from router.control.model_state import ModelState, model_state
from router.control.pools import PoolStatus
from router.observability.metrics.families import counter, gauge
from router.served_model import ServedModel


def model_metrics(
    model: ServedModel, pools: Sequence[PoolStatus], traffic: Mapping[str, Mapping[str, float]]
) -> Iterator[Metric]:
    state, _ = model_state(model.load_error, pools)
    yield gauge(
        "model_state",
        "1 for the state that the model is in, and 0 for the others.",
        ["state"],
        {(each,): each == state for each in get_args(ModelState)},
    )
    for name, meaning in (
        ("prompt_tokens", "Prompt tokens of the model's finished requests."),
        ("cached_tokens", "The model's prompt tokens that were served from the prefix cache."),
        ("completion_tokens", "Output tokens of the model's finished requests."),
    ):
        yield counter(f"model_{name}", meaning, [], {(): getattr(model.counts.usage, name)})
    yield gauge(
        "traffic_share",
        "The model's configured share of a name under `traffic`.",
        ["name"],
        {(name,): shares[model.name] for name, shares in traffic.items() if model.name in shares},
    )
    yield counter(
        "traffic_requests",
        "Finished requests for a name under `traffic`, by the model that answered.",
        ["name"],
        {(name,): count for name, count in model.counts.traffic_requests.items()},
    )
