"""Starts and stops a request's orders on workers, and maps each order to its request."""

import random
from itertools import takewhile

from protocol import worker_pb2 as pb
from protocol.step_costs import pause_share
from protocol.tokens import pack_tokens
from router.dispatch.conflicts import limit_load
from router.dispatch.request_state import Assignment, RequestState
from router.fleet.links import Links
from router.fleet.worker_view import Booking, WorkerView
from router.placement.route import Route, Target
from router.settings import SloSettings

# TensorRT-LLM needs its transfer ids in this range, and uses ours.
_ORDER_IDS = (1 << 40, 1 << 63)


class Assignments:
    def __init__(self, links: Links, slo: SloSettings, rng: random.Random) -> None:
        self.request_of: dict[int, RequestState] = {}
        self._links = links
        self.slo = slo
        self._rng = rng

    def on(self, worker: WorkerView) -> list[tuple[RequestState, Assignment]]:
        return [
            (request, assignment)
            for order_id, request in self.request_of.items()
            if (assignment := self.find(request, order_id)).worker is worker
        ]

    def followers(self, leader: RequestState, assignment: Assignment) -> list[RequestState]:
        """The requests, oldest first, that count on a prefix that this order was to compute."""
        later_ids = takewhile(assignment.order_id.__ne__, reversed(self.request_of))
        later = dict.fromkeys(self.request_of[order_id] for order_id in later_ids)
        return [
            request
            for request in reversed(later)
            if request is not leader
            and not request.generated
            and not assignment.expected_keys.isdisjoint(request.keys)
        ]

    @staticmethod
    def find(request: RequestState, order_id: int) -> Assignment:
        assignment = (
            request.assignment
            if request.assignment and request.assignment.order_id == order_id
            else request.next_assignment
        )
        assert assignment is not None
        return assignment

    def start(self, request: RequestState, route: Route) -> None:
        """The decode worker gets its order at once, so that every router sees its room as taken."""
        due_in_ms = self.slo.due_in_s(route.own_s) * 1e3
        if route.prefill is None:
            request.assignment = self._send(request, route.decode, due_in_ms)
            return
        request.assignment = self._send(request, route.prefill, due_in_ms, prefill_only=True)
        if request.template.sampling.max_tokens - len(request.generated) > 1:
            request.next_assignment = self._send(
                request, route.decode, due_in_ms, awaits=request.assignment
            )

    def send_kv_ready(self, request: RequestState) -> None:
        assert request.next_assignment is not None
        assert request.held is not None
        request.assignment, request.next_assignment = request.next_assignment, None
        kv_ready = pb.KvReady(
            order_id=request.assignment.order_id,
            token_id=request.generated[-1],
            ticket=request.held.ticket,
        )
        request.assignment.worker.send(pb.Command(kv_ready=kv_ready))

    def note_start(self, assignment: Assignment, start: pb.OrderStart) -> None:
        assignment.worker.index.retract(assignment.expected_keys)
        assignment.expected_keys = set()
        if assignment.source is None:
            return
        if start.transfer_failed:
            self._links.note_failure(assignment.source, assignment.worker)
        elif start.transferred_tokens:
            copy_s = start.copy_ms / 1e3
            self._links.note_copy(
                assignment.source, assignment.worker, start.transferred_tokens, copy_s
            )
        assignment.source = None

    def close(self, request: RequestState, assignment: Assignment) -> None:
        """Forget an order that has ended."""
        del self.request_of[assignment.order_id]
        assignment.worker.index.retract(assignment.expected_keys)
        if request.assignment is assignment:
            request.assignment = None
        else:
            request.next_assignment = None

    def cancel(self, request: RequestState, assignment: Assignment | None) -> None:
        if assignment is not None:
            self.close(request, assignment)
            _tell(assignment.worker, pb.Command(cancel=assignment.order_id))

    def release_kv(self, request: RequestState) -> None:
        """Harmless if the reader has ended the lease already."""
        held, request.held = request.held, None
        if held is not None:
            _tell(held.assignment.worker, pb.Command(release=held.assignment.order_id))

    def _send(
        self,
        request: RequestState,
        target: Target,
        due_in_ms: float,
        *,
        prefill_only: bool = False,
        awaits: Assignment | None = None,
    ) -> Assignment:
        worker, source = target.worker, awaits.worker if awaits else target.kv_source
        command = pb.Command(start=request.template)
        order = command.start
        order.order_id = self._rng.randrange(*_ORDER_IDS)
        order.prefill_only, order.awaits_kv = prefill_only, awaits is not None
        order.due_in_ms, order.expected_blocks = due_in_ms, target.cached_blocks
        if awaits is None:
            limit_load(order, request, target)
        if request.generated:
            order.packed_tokens += pack_tokens(request.generated)
        if request.is_open_ended and not prefill_only:
            room_tokens = worker.hello.max_context_tokens - order.prompt_tokens
            order.sampling.max_tokens = min(order.sampling.max_tokens, room_tokens)
        if request.held is not None:
            order.ticket, source = request.held.ticket, request.held.assignment.worker
        if target.kv_source is not None:
            order.kv_source.worker_id = target.kv_source.id
            order.kv_source.address = target.kv_source.hello.address
            order.kv_source.blocks = target.source_blocks
            order.kv_source.is_computing = target.source_is_computing
        if source is not None:
            self._links.note_use(source, worker)
        context_tokens = 0 if prefill_only else order.prompt_tokens + len(request.generated)
        booking = Booking(
            target.tokens, target.attention, context_tokens, target.new_blocks, pause_share(order)
        )
        number = worker.start(command, booking)
        self.request_of[order.order_id] = request
        expected_keys = worker.index.expect(request.keys[target.cached_blocks :])
        return Assignment(worker, order.order_id, number, prefill_only, source, expected_keys)


def _tell(worker: WorkerView, command: pb.Command) -> None:
    if worker.state != "lost":
        worker.send(command)
