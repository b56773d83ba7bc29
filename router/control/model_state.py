"""One word for how a model is, for `/v1/cluster` and for the metrics."""

from collections.abc import Sequence
from typing import Literal

from router.control.interface import PoolTarget
from router.control.pools import PoolStatus
from router.control.serve_messages import is_start_failure

ModelState = Literal["ready", "degraded", "asleep", "waking", "down", "failed"]


def may_wake(targets: Sequence[PoolTarget | None]) -> bool:
    """Whether a request should wait for the model whose pools have these targets to start."""
    return _scales_to_zero(targets) and not any(
        is_start_failure(each.problem) for each in targets if each
    )


def _scales_to_zero(targets: Sequence[PoolTarget | None]) -> bool:
    """Without a scaling policy, a pool's maximum is its minimum, and so nothing would wake it."""
    return all(each and not each.min_replicas for each in targets) and any(
        each and each.max_replicas for each in targets
    )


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
    if not _scales_to_zero([pool.target for pool in pools]):
        return "down", problem
    return "waking" if any(each.wanted_replicas for each in targets.values()) else "asleep", problem
