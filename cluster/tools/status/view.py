"""Lays the status out for a terminal."""

import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from cluster.tools.status.source import Json

_DECISIONS_SHOWN = 5
_DEPARTURES_SHOWN = 10
_COLOURS = {
    "ready": "green",
    "starting": "cyan",
    "degraded": "yellow",
    "draining": "yellow",
    "leaving": "yellow",
    "stopped": "dim",
    "asleep": "dim",
    "waking": "cyan",
}


def draw(status: Json) -> RenderableType:
    pools = [*status["pools"], status["router_pool"]]
    # A router of an earlier release lists neither departed workers nor role changes.
    departed = status.get("departed_workers", [])[:_DEPARTURES_SHOWN]
    role_changes = status.get("role_changes", [])[-_DECISIONS_SHOWN:]
    models = status.get("models", [])
    title = ", ".join(each["name"] for each in models) or status["model"]
    parts: list[RenderableType] = [plain(title, "bold"), *_figures(status["activity"])]
    # The figures above already describe a single model, unless it is asleep.
    lists_models = len(models) > 1 or any(each["state"] in ("asleep", "waking") for each in models)
    parts += [plain(each, "bold yellow") for each in _problems(status, pools)]
    for headings, rows in (
        (
            "Model,State,Workers,Requests/s,TTFT p95,ITL p95,Hit rate,Refused,Failed,Source",
            [_model_row(each, status["activity"]) for each in models if lists_models],
        ),
        ("Name,Split between", [*map(_traffic_row, status.get("traffic", {}).items())]),
        ("Pool,Role,State,Ready,Wanted,Min-max,Reason", [*map(_pool_row, pools)]),
        (
            "Worker,Role,Node,State,Requests,Queued tokens,KV used,KV leases",
            [*map(_worker_row, status["workers"]), *map(_departed_row, departed)],
        ),
        ("Router,Node,Metrics", sorted(map(_router_row, status["routers"]))),
        (
            "Scaled at,Pool,Replicas,Reason",
            [*map(_decision_row, status["decisions"])][-_DECISIONS_SHOWN:],
        ),
        ("Changed at,Worker,Role,Reason", [*map(_role_change_row, role_changes)]),
    ):
        if rows:
            parts += ["", _table(headings.split(","), rows)]
    return Group(*parts)


def draw_failure(failure: Json) -> RenderableType:
    heard = f"The cluster last answered at {_when(failure['last_heard_unix_s'])}. Still trying."
    return Group(plain(failure["error"], "red"), plain(heard))


def plain(value: object, style: str = "") -> Text:
    """The value as literal text: rich's markup and terminal escapes have no effect."""
    text = "-" if value is None else str(value)
    return Text("".join(each if each.isprintable() else " " for each in text), style)


def _figures(activity: Json) -> Iterator[Text]:
    minute = activity["last_minute"]
    percent, p95 = partial(_percent, minute), partial(_p95, minute)
    yield plain(
        f"Last minute: {minute['requests_per_s'] or 0:,.1f} requests/s, "
        f"{minute['tokens_per_s'] or 0:,.0f} output tokens/s, "
        f"{minute['refusals']} refused, {minute['failures']} failed"
    )
    yield plain(
        f"p95 latency: TTFT {p95('first_token_ms')}, inter-token {p95('inter_token_ms')}, "
        f"KV transfer {p95('transfer_ms')}"
    )
    yield plain(
        f"Prefix cache hit rate {percent('hit_rate')}, disaggregated {percent('split_rate')}, "
        f"{activity['waiting_requests']} queued at routers"
    )


def _percent(minute: Json, key: str) -> str:
    return "-" if minute[key] is None else f"{minute[key]:.0%}"


def _p95(minute: Json, key: str) -> str:
    return "-" if minute[key]["p95"] is None else f"{minute[key]['p95']:,.0f} ms"


def _problems(status: Json, pools: Iterable[Json]) -> Iterator[str]:
    for cause in status.get("config_problems", []):
        yield f"! The latest configuration was refused, so the previous one stays in force: {cause}"
    for model in status.get("models", []):
        if model["state"] == "failed":
            yield f"! the model {model['name']} cannot serve: {model['problem']}"
    for pool in pools:
        if pool["problem"]:
            yield f"! {pool['name']}: {pool['problem']}"
    for worker in status["workers"]:
        if worker.get("problem"):
            yield f"! {worker['id']} gets no requests, because {worker['problem']}"
        for transport in worker["slow_transports"]:
            yield f"! {worker['id']}: KV transfers over {transport} are slow"
    for router in status["activity"]["silent_routers"]:
        yield f"! {router} does not answer, so these figures omit its requests"


def _model_row(model: Json, activity: Json) -> Sequence[object]:
    figures: list[object] = [None] * 6
    # During an upgrade, a router of an earlier release may have answered for the activity.
    if minute := activity.get("models", {}).get(model["name"]):
        figures = [
            f"{minute['requests_per_s'] or 0:,.1f}",
            _p95(minute, "first_token_ms"),
            _p95(minute, "inter_token_ms"),
            _percent(minute, "hit_rate"),
            minute["refusals"],
            minute["failures"],
        ]
    return model["name"], _state(model), model["ready_workers"], *figures, model["source"]


def _traffic_row(entry: tuple[str, dict[str, float]]) -> Sequence[object]:
    name, shares = entry
    return name, ", ".join(f"{side} {100 * share:g}%" for side, share in shares.items())


def _pool_row(pool: Json) -> Sequence[object]:
    wanted = pool["wanted_replicas"]
    bounds = None if wanted is None else f"{pool['min_replicas']}-{pool['max_replicas']}"
    ready = pool.get("ready_workers", pool.get("ready_routers"))
    return pool["name"], pool["role"], _state(pool), ready, wanted, bounds, pool["reason"]


def _worker_row(worker: Json) -> Sequence[object]:
    used = f"{worker['used_blocks'] / max(1, worker['total_blocks']):.0%}"
    load = worker["active_requests"], worker["queued_tokens"], used, worker["leases"]
    return worker["id"], worker["role"], worker["node"], _state(worker), *load


def _departed_row(worker: Json) -> Sequence[object]:
    state = _state(worker).append(f" at {_when(worker['unix_time_s'])}")
    return worker["id"], worker["role"], worker["node"], state, None, None, None, None


def _router_row(router: Json) -> tuple[str, str, str]:
    return router["id"], router["node"], router.get("metrics_address", "-")


def _decision_row(decision: Json) -> Sequence[object]:
    change = f"{decision['from_replicas']} -> {decision['to_replicas']}"
    return _when(decision["unix_time_s"]), decision["pool"], change, decision["reason"]


def _role_change_row(change: Json) -> Sequence[object]:
    roles = f"{change['from_role']} -> {change['to_role']}"
    return _when(change["unix_time_s"]), change["worker"], roles, change["reason"]


def _when(unix_time_s: float) -> str:
    return time.strftime("%b %d %H:%M:%S", time.localtime(unix_time_s))


def _state(member: Json) -> Text:
    state = "starting" if member.get("starting") else member["state"]
    return plain(state, _COLOURS.get(state, "red"))


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    columns = (Column(each, overflow="fold") for each in headings)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(each if isinstance(each, Text) else plain(each) for each in row))
    return table
