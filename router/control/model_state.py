"""One word for how a model is, for `/v1/cluster` and for the metrics."""

from collections.abc import Sequence
from typing import Literal

from router.control.pools import PoolStatus
from router.control.serve_messages import is_start_failure

ModelState = Literal["ready", "degraded", "asleep", "waking", "down", "failed"]


def model_state(load_error: str, pools: Sequence[PoolStatus]) -> tuple[ModelState, str]:
    """The state, and the cause if it is known. `load_error` is the router's own, if it has one."""
    if load_error:
        return "failed", f"the router cannot load it: {load_error}"
    targets = {pool.name: pool.target for pool in pools if pool.target}
    problems = [f"pool {name}: {each.problem}" for name, each in targets.items() if each.problem]
    problem = next(filter(is_start_failure, problems), problems[0] if problems else "")
    if any(pool.ready_replicas for pool in pools):
        return "ready" if all(pool.state == "ready" for pool in pools) else "degraded", problem
    if is_start_failure(problem):
        return "failed", problem
    if len(targets) < len(pools) or any(each.min_replicas for each in targets.values()):
        return "down", problem
    return "waking" if any(each.wanted_replicas for each in targets.values()) else "asleep", problem
