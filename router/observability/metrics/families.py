"""Short ways to write prometheus-client's metric families."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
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


def labelled(families: Iterable[Metric], **labels: str) -> Iterator[Metric]:
    for family in families:
        family.samples = [each._replace(labels=each.labels | labels) for each in family.samples]
        yield family


def merged(families: Iterable[Metric]) -> list[Metric]:
    """The text format needs all the samples of a family together."""
    by_name: dict[str, Metric] = {}
    for family in families:
        if (first := by_name.setdefault(family.name, family)) is not family:
            first.samples += family.samples
    return list(by_name.values())
