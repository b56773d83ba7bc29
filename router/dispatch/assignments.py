"""Starts and stops a job's orders on workers, and knows whose each order is."""

import random

from protocol import worker_pb2 as pb
from protocol.step_costs import pause_share
from protocol.tokens import pack_tokens
from router.dispatch.request_state import Job, Leg
from router.fleet.links import Links
from router.fleet.worker_view import Booking, WorkerView
from router.placement.route import Route, Stop
from router.settings import SloSettings

# TensorRT-LLM needs its transfer ids in this range, and uses ours.
_ORDER_IDS = (1 << 40, 1 << 63)


class Legs:
    def __init__(self, links: Links, slo: SloSettings, rng: random.Random) -> None:
        self.job_of: dict[int, Job] = {}
        self._links = links
        self._slo = slo
        self._rng = rng

    def on(self, worker: WorkerView) -> list[tuple[Job, Leg]]:
        return [
            (job, leg)
            for order_id, job in self.job_of.items()
            if (leg := self.find(job, order_id)).worker is worker
        ]

    @staticmethod
    def find(job: Job, order_id: int) -> Leg:
        leg = job.leg if job.leg and job.leg.order_id == order_id else job.next_leg
        assert leg is not None
        return leg

    def start(self, job: Job, route: Route) -> None:
        """The decode worker gets its order at once, so that every router sees its room as taken."""
        due_in_ms = self._slo.due_in_s(route.own_s) * 1e3
        if route.prefill is None:
            job.leg = self._send(job, route.decode, due_in_ms)
            return
        job.leg = self._send(job, route.prefill, due_in_ms, hand_off=True)
        if job.template.sampling.max_tokens - len(job.generated) > 1:
            job.next_leg = self._send(job, route.decode, due_in_ms, awaits=job.leg)

    def hand_over(self, job: Job) -> None:
        assert job.next_leg is not None
        assert job.held is not None
        job.leg, job.next_leg = job.next_leg, None
        hand_over = pb.HandOver(
            order_id=job.leg.order_id, token_id=job.generated[-1], ticket=job.held.ticket
        )
        job.leg.worker.send(pb.Command(hand_over=hand_over))

    def note_start(self, leg: Leg, start: pb.OrderStart) -> None:
        leg.worker.index.retract(leg.expected_keys)
        leg.expected_keys = set()
        if leg.source is None:
            return
        if start.transfer_failed:
            self._links.note_failure(leg.source, leg.worker)
        elif start.transferred_tokens:
            copy_s = start.copy_ms / 1e3
            self._links.note_copy(leg.source, leg.worker, start.transferred_tokens, copy_s)
        leg.source = None

    def close(self, job: Job, leg: Leg) -> None:
        """Forget an order that has ended."""
        del self.job_of[leg.order_id]
        leg.worker.index.retract(leg.expected_keys)
        if job.leg is leg:
            job.leg = None
        else:
            job.next_leg = None

    def cancel(self, job: Job, leg: Leg | None) -> None:
        if leg is not None:
            self.close(job, leg)
            _tell(leg.worker, pb.Command(cancel=leg.order_id))

    def release_kv(self, job: Job) -> None:
        """Harmless if the reader has ended the lease already."""
        held, job.held = job.held, None
        if held is not None:
            _tell(held.leg.worker, pb.Command(release=held.leg.order_id))

    def _send(
        self,
        job: Job,
        stop: Stop,
        due_in_ms: float,
        *,
        hand_off: bool = False,
        awaits: Leg | None = None,
    ) -> Leg:
        worker, source = stop.worker, awaits.worker if awaits else stop.lender
        command = pb.Command(start=job.template)
        order = command.start
        order.order_id = self._rng.randrange(*_ORDER_IDS)
        order.hand_off, order.awaits_hand_over = hand_off, awaits is not None
        order.due_in_ms, order.expected_blocks = due_in_ms, stop.cached_blocks
        if job.generated:
            order.packed_tokens += pack_tokens(job.generated)
        if job.is_open_ended and not hand_off:
            room_tokens = worker.hello.max_context_tokens - order.prompt_tokens
            order.sampling.max_tokens = min(order.sampling.max_tokens, room_tokens)
        if job.held is not None:
            order.ticket, source = job.held.ticket, job.held.leg.worker
        if stop.lender is not None:
            order.lender.worker_id = stop.lender.id
            order.lender.address = stop.lender.hello.address
            order.lender.blocks = stop.lent_blocks
            order.lender.is_computing = stop.lender_is_computing
        if source is not None:
            self._links.note_use(source, worker)
        context_tokens = 0 if hand_off else order.prompt_tokens + len(job.generated)
        booking = Booking(
            stop.tokens, stop.attention, context_tokens, stop.new_blocks, pause_share(order)
        )
        number = worker.start(command, booking)
        self.job_of[order.order_id] = job
        expected_keys = worker.index.expect(job.keys[stop.cached_blocks :])
        return Leg(worker, order.order_id, number, hand_off, source, expected_keys)


def _tell(worker: WorkerView, command: pb.Command) -> None:
    if worker.state != "lost":
        worker.send(command)
