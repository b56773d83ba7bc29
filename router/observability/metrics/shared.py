"""The metrics of workers and pools. Every router exports all of them: do not sum over routers."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from prometheus_client.core import Metric

from router.control.interface import PoolTarget
from router.control.pools import PoolStatus
from router.fleet.worker_view import WorkerView
from router.observability.metrics.families import counter, gauge

_WORKER = ["pool", "role", "worker"]
# Each with its name, its field of `Load`, and its meaning.
_FROM_LOAD = (
    (gauge, "active_requests", "active_requests", "Sequences running or waiting on the worker."),
    (gauge, "queued_tokens", "queued_tokens", "Prompt tokens waiting for prefill on the worker."),
    (gauge, "kv_used_blocks", "used_blocks", "KV cache blocks in use, which cannot be evicted."),
    (
        gauge,
        "kv_cached_blocks",
        "cached_blocks",
        "KV cache blocks in the prefix cache, which a later prompt can reuse.",
    ),
    (
        gauge,
        "kv_wanted_blocks",
        "wanted_blocks",
        "KV cache blocks that waiting sequences will need.",
    ),
    (gauge, "leases", "leases", "Prompts whose KV cache is held until another worker has read it."),
    (
        counter,
        "computed_prompt_tokens",
        "computed_prompt_tokens",
        "Prompt tokens that the worker has prefilled, not counting cached ones.",
    ),
    (counter, "preemptions", "preemptions", "Sequences preempted because the KV cache was full."),
    (gauge, "kv_host_blocks", "host_blocks", "KV cache blocks offloaded to host memory."),
    (
        counter,
        "restored_tokens",
        "restored_tokens",
        "Tokens whose KV cache was restored from host memory.",
    ),
    (counter, "drafted_tokens", "drafted_tokens", "Draft tokens proposed by speculative decoding."),
    (
        counter,
        "accepted_draft_tokens",
        "accepted_draft_tokens",
        "Draft tokens accepted by speculative decoding.",
    ),
)
# The same, of `TransferTotals`.
_FROM_TRANSFERS = (
    (counter, "transfer_bytes", "received_bytes", "Bytes of KV cache received from other workers."),
    (
        counter,
        "transfer_copy_seconds",
        "copy_s",
        "Seconds spent copying KV cache from other workers.",
    ),
    (
        gauge,
        "transfer_slow",
        "is_slow",
        "1 if the worker's latest large KV transfers were far slower than expected, otherwise 0.",
    ),
)


def worker_metrics(views: Collection[WorkerView]) -> Iterator[Metric]:
    workers: dict[tuple[str, ...], WorkerView] = {
        (each.hello.pool, each.hello.role, each.id): each for each in views
    }
    for family, name, field, meaning in _FROM_LOAD:
        values = {key: getattr(each.report, field) for key, each in workers.items()}
        yield family(f"worker_{name}", meaning, _WORKER, values)
    capacities = {key: each.hello.total_blocks for key, each in workers.items()}
    yield gauge(
        "worker_kv_capacity_blocks",
        "The size of the worker's KV cache, in blocks.",
        _WORKER,
        capacities,
    )
    faults = {key: each.is_unresponsive for key, each in workers.items()}
    yield gauge(
        "worker_unresponsive",
        "1 if the worker's engine is stuck or its heartbeats have stopped, otherwise 0.",
        _WORKER,
        faults,
    )
    transfers = {
        (*key, totals.transport): totals
        for key, each in workers.items()
        for totals in each.report.transfers
    }
    for family, name, field, meaning in _FROM_TRANSFERS:
        values = {key: getattr(totals, field) for key, totals in transfers.items()}
        yield family(f"worker_{name}", meaning, [*_WORKER, "transport"], values)


def pool_metrics(pools: Sequence[PoolStatus]) -> Iterator[Metric]:
    yield gauge(
        "pool_ready_replicas",
        "Workers in the pool that are ready for requests.",
        ["pool"],
        {(pool.name,): pool.ready_replicas for pool in pools},
    )
    yield gauge(
        "pool_degraded",
        "1 if the pool is below min_replicas or cannot start the replicas it wants, otherwise 0.",
        ["pool"],
        {(pool.name,): pool.state != "ready" for pool in pools},
    )


def target_metrics(targets: Mapping[str, PoolTarget]) -> Iterator[Metric]:
    for field, meaning in (
        ("wanted_replicas", "Replicas that the autoscaler asks for."),
        ("min_replicas", "The fewest replicas that the autoscaler may ask for."),
        ("max_replicas", "The most replicas that the autoscaler may ask for."),
    ):
        values: dict[tuple[str, ...], float] = {
            (name,): getattr(target, field) for name, target in targets.items()
        }
        yield gauge(f"pool_{field}", meaning, ["pool"], values)
