"""The metrics of workers and pools. Every router gives them all, so they must not be added up."""

from collections.abc import Collection, Iterator, Sequence

from prometheus_client.core import Metric

from router.control.interface import Scaling
from router.control.pools import PoolStatus
from router.fleet.worker_view import WorkerView
from router.observability.metrics.families import counter, gauge

_WORKER = ["pool", "role", "worker"]
# Each with its name, its field of `Load`, and its meaning.
_FROM_LOAD = (
    (gauge, "active_requests", "active_requests", "Sequences, running or waiting."),
    (gauge, "queued_tokens", "queued_tokens", "Prompt tokens still to be computed."),
    (gauge, "kv_used_blocks", "used_blocks", "KV blocks that cannot be evicted."),
    (gauge, "kv_cached_blocks", "cached_blocks", "KV blocks that a later prompt can reuse."),
    (gauge, "kv_wanted_blocks", "wanted_blocks", "KV blocks that waiting sequences will need."),
    (gauge, "leases", "leases", "Prompts whose KV is held for another worker to read."),
    (counter, "computed_prompt_tokens", "computed_prompt_tokens", "Prompt tokens computed."),
    (counter, "preemptions", "preemptions", "Sequences whose KV was dropped for lack of room."),
    (gauge, "kv_host_blocks", "host_blocks", "KV blocks in the host tier."),
    (counter, "restored_tokens", "restored_tokens", "Tokens brought back from the host tier."),
    (counter, "drafted_tokens", "drafted_tokens", "Tokens that speculation guessed."),
    (counter, "accepted_draft_tokens", "accepted_draft_tokens", "Those of them that were right."),
)
# The same, of `TransferTotals`.
_FROM_TRANSFERS = (
    (counter, "transfer_bytes", "received_bytes", "KV read from other workers."),
    (counter, "transfer_copy_seconds", "copy_s", "The time that those copies took."),
    (gauge, "transfer_slow", "is_slow", "1 if the latest large copies were far too slow."),
)


def worker_metrics(views: Collection[WorkerView]) -> Iterator[Metric]:
    workers: dict[tuple[str, ...], WorkerView] = {
        (each.hello.pool, each.hello.role, each.id): each for each in views
    }
    for family, name, field, meaning in _FROM_LOAD:
        values = {key: getattr(each.report, field) for key, each in workers.items()}
        yield family(f"worker_{name}", meaning, _WORKER, values)
    capacities = {key: each.hello.total_blocks for key, each in workers.items()}
    yield gauge("worker_kv_capacity_blocks", "All of its KV blocks.", _WORKER, capacities)
    faults = {key: each.is_unresponsive for key, each in workers.items()}
    yield gauge("worker_unresponsive", "1 if it is stuck or silent.", _WORKER, faults)
    transfers = {
        (*key, totals.transport): totals
        for key, each in workers.items()
        for totals in each.report.transfers
    }
    for family, name, field, meaning in _FROM_TRANSFERS:
        values = {key: getattr(totals, field) for key, totals in transfers.items()}
        yield family(f"worker_{name}", meaning, [*_WORKER, "transport"], values)


def pool_metrics(pools: Sequence[PoolStatus], scaling: Scaling) -> Iterator[Metric]:
    yield gauge(
        "pool_ready_replicas",
        "Workers that take requests.",
        ["pool"],
        {(pool.name,): pool.ready_replicas for pool in pools},
    )
    yield gauge(
        "pool_degraded",
        "1 if the pool is below its minimum, or wants replicas that cannot come.",
        ["pool"],
        {(pool.name,): pool.state != "ready" for pool in pools},
    )
    for field, meaning in (
        ("wanted_replicas", "Replicas that the autoscaler asks for."),
        ("min_replicas", "The fewest that it may ask for."),
        ("max_replicas", "The most that it may ask for."),
    ):
        values: dict[tuple[str, ...], float] = {
            (name,): getattr(target, field) for name, target in scaling.targets.items()
        }
        yield gauge(f"pool_{field}", meaning, ["pool"], values)
