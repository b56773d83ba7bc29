"""What a router counts, for Prometheus. Each router counts its own requests."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from protocol.errors import RequestError
from router.tenants.tenant import Tenant

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_OUTCOMES = {401: "denied", 403: "denied", 408: "slow_client", 429: "overloaded", 499: "cancelled"}


class Metrics:
    """No label's value comes from a client."""

    def __init__(self, tenants: Sequence[Tenant]) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_TenantUsage(tenants))
        self._requests = Counter(
            "baton_requests",
            "Requests that have ended.",
            ["route", "tenant", "outcome"],
            registry=self.registry,
        )

    def count_request(self, route: str, tenant: str, error: RequestError | None) -> None:
        self._requests.labels(route, tenant, outcome_of(error)).inc()

    def render(self) -> bytes:
        return generate_latest(self.registry)


def outcome_of(error: RequestError | None) -> str:
    if error is None:
        return "ok"
    if error.code == "rate_limit_exceeded":
        return "rate_limited"
    return _OUTCOMES.get(error.status, "failed" if error.status >= 500 else "invalid")


class _TenantUsage(Collector):
    """Reads plain integers at each scrape, so that counting a token takes no lock."""

    def __init__(self, tenants: Sequence[Tenant]) -> None:
        self._tenants = tenants

    def collect(self) -> Iterator[Metric]:
        for name, meaning in (
            ("prompt_tokens", "Prompt tokens of requests that have ended."),
            ("cached_tokens", "Those prompt tokens that no worker had to compute."),
            ("completion_tokens", "Tokens generated."),
        ):
            tokens = CounterMetricFamily(f"baton_tenant_{name}", meaning, labels=["tenant"])
            for tenant in self._tenants:
                tokens.add_metric([tenant.name], getattr(tenant.usage, name))
            yield tokens
        active = GaugeMetricFamily(
            "baton_tenant_active_requests", "Requests under way.", labels=["tenant"]
        )
        for tenant in self._tenants:
            active.add_metric([tenant.name], tenant.active_requests)
        yield active
