"""NVIDIA Dynamo's cost rule, as a policy for the planner to run beside ours."""

from router.fleet.worker_view import WorkerView
from router.placement.baselines import Baseline
from router.placement.request import PlacementRequest


def dynamo_rule(weight: float) -> type[Baseline]:
    """The lowest `weight` x blocks still to prefill, plus blocks in use for decoding."""

    class DynamoRule(Baseline):
        def _pick(self, request: PlacementRequest, workers: list[WorkerView]) -> WorkerView:
            def cost(worker: WorkerView) -> float:
                own_blocks = request.tokens / self._block_tokens - worker.index.cached_blocks(
                    request.keys
                )
                prefill_blocks = worker.queued_tokens / self._block_tokens + own_blocks
                return weight * prefill_blocks + worker.hello.total_blocks - worker.free_blocks

            self._rng.shuffle(workers)
            return min(workers, key=cost)

    return DynamoRule
