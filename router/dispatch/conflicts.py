"""Optimistic concurrency between routers.

Requests that reach several routers at the same moment are all placed on the worker that looks
best, since no router has yet heard of the others' orders. So an order says how much load its
router counted on. A worker with much more sends the order back, and the router places it again.
"""

from protocol.step_costs import LONG_PROMPT_TOKENS, pause_share
from protocol.worker_pb2 import WorkOrder
from router.dispatch.request_state import RequestState
from router.placement.route import Target

# Each conflict costs a round trip and a placement. After this many, the order stays where it goes.
MOST_CONFLICTS = 6
# A conflict that adds less than this share of a step to a TPOT is not worth that cost.
_HARMLESS_STEP_SHARE = 0.1
_NO_TIME_S = 1e-12


def limit_load(order: WorkOrder, request: RequestState, target: Target) -> None:
    """Set the limits on the order that computes the request's prompt, if other routers exist.

    Prompts that this router has not seen would pause the order's stream, and the order's own
    prompt would pause streams that this router has not seen.
    """
    worker, step_costs = target.worker, target.worker.step_costs
    if worker.report.routers < 2 or request.generated or request.conflicts >= MOST_CONFLICTS:
        return
    harmless_s = _HARMLESS_STEP_SHARE * step_costs.step_s
    token_s = max(step_costs.prefill_token_s * pause_share(order), _NO_TIME_S)
    own_s = max(worker.prefill_s(target.tokens, target.attention), _NO_TIME_S)
    unseen_tokens = min(int(harmless_s / token_s), LONG_PROMPT_TOKENS - 1)
    order.load_limit.queued_tokens = worker.queued_tokens + unseen_tokens
    order.load_limit.pause_share = worker.pause_share + harmless_s / own_s
