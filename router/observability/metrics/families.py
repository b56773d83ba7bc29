"""Short ways to write prometheus-client's metric families."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString

from router.observability.metrics.histogram import BOUNDS_S, Histogram

# By the values of the labels.
Values = Mapping[tuple[str, ...], float]
_EDGES = [*map(floatToGoString, BOUNDS_S), "+Inf"]


def counter(name: str, meaning: str, labels: Sequence[str], values: Values) -> Metric:
    return _filled(CounterMetricFamily(f"baton_{name}", meaning, labels=labels), values)


def gauge(name: str, meaning: str, labels: Sequence[str], values: Values) -> Metric:
    return _filled(GaugeMetricFamily(f"baton_{name}", meaning, labels=labels), values)


def histogram(
    name: str, meaning: str, labels: Sequence[str], values: Mapping[tuple[str, ...], Histogram]
) -> Metric:
    family = HistogramMetricFamily(f"baton_{name}_seconds", meaning, labels=labels)
    for key, each in values.items():
        family.add_metric(key, list(zip(_EDGES, accumulate(each.counts), strict=True)), each.sum_s)
    return family


def _filled(family: CounterMetricFamily | GaugeMetricFamily, values: Values) -> Metric:
    for key, value in values.items():
        family.add_metric(key, value)
    return family
