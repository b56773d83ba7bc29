"""Runs requests through a simulated cluster."""

import asyncio
import gc
import random
from collections.abc import Callable, Coroutine, Sequence
from itertools import cycle
from typing import Any, TypeVar

from cluster.tools.plan.fleet import Elasticity, Roles, SimulatedFleet
from cluster.tools.plan.layout import Layout, UnloadedTimes
from cluster.tools.simulation.members import SimulatedRouter
from cluster.tools.simulation.network import Network
from cluster.tools.simulation.virtual_time import simulate
from cluster.tools.traffic.drive import drive
from cluster.tools.traffic.request import Outcome, Request
from protocol import worker_pb2 as pb
from protocol.errors import RequestError
from protocol.logs import silenced
from protocol.tokens import pack_tokens
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.request_state import FinishReason, RequestState
from router.placement.placement import Placement

T = TypeVar("T")

_CONNECT_S = 0.5
# From `benchmarks.router_cpu`. The way from a client to the placement, and as much back.
_HTTP_S = 0.002
# A step's tokens are written one after another, so a stream's end waits for the others'.
_TOKEN_WRITE_S = 0.00004


def replay(
    layout: Layout,
    requests: Sequence[Request],
    *,
    concurrency: int | None = None,
    unloaded: UnloadedTimes | None = None,
    policy: type[Placement] | None = None,
    on_outcome: Callable[[], None] = lambda: None,
    elasticity: Elasticity | None = None,
    roles: Roles | None = None,
) -> list[Outcome]:
    """The same arguments give the same outcomes. Without `elasticity`, no pool is scaled."""

    async def run() -> list[Outcome]:
        cluster = SimulatedCluster(layout, unloaded, policy, elasticity, roles)
        await cluster.start()
        if elasticity is None and not layout.changes_roles:
            return await drive(requests, cluster.send, concurrency, on_outcome)
        async with asyncio.TaskGroup() as group:
            control = group.create_task(cluster.control())
            outcomes = await drive(requests, cluster.send, concurrency, on_outcome)
            control.cancel()
        return outcomes

    return simulate_quietly(run())


def simulate_quietly(main: Coroutine[Any, Any, T]) -> T:
    # Full collections would walk the caches' millions of keys again and again.
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000, 20, 100)
    try:
        with silenced():
            return simulate(main)
    finally:
        gc.set_threshold(*thresholds)
        gc.collect()


class SimulatedCluster:
    """One model's workers and routers. Build it on the event loop that is to run it."""

    def __init__(
        self,
        layout: Layout,
        unloaded: UnloadedTimes | None = None,
        policy: type[Placement] | None = None,
        elasticity: Elasticity | None = None,
        roles: Roles | None = None,
    ) -> None:
        self._layout, self._policy = layout, policy
        self._unloaded = unloaded or UnloadedTimes([spec.engine for spec in layout.pools()])
        self._rng, self._network = random.Random(0), Network(layout.link_gb_per_s)
        self._fleet = SimulatedFleet(layout, self._network, self._rng, elasticity, roles or Roles())

    async def start(self) -> None:
        await self._fleet.start()
        spec = self._layout.router()
        self._routers = [
            SimulatedRouter(f"router-{number}", spec, self._network, self._rng, self._policy)
            for number in range(spec.settings.min_replicas)
        ]
        for router in self._routers:
            router.discover()
        await asyncio.sleep(_CONNECT_S)
        self._dispatchers = cycle(router.dispatcher for router in self._routers)

    async def control(self) -> None:
        """Scales the pools and assigns roles, until it is cancelled."""
        await self._fleet.control(self._routers)

    async def send(self, request: Request) -> Outcome:
        outcome = await _Client().serve(next(self._dispatchers), request)
        unloaded_s = self._unloaded.first_token_s(request.prompt_tokens)
        outcome.ttft_objective_s = self._layout.config.slo.first_token_s(unloaded_s)
        return outcome


class _Client:
    def __init__(self) -> None:
        self._clock = asyncio.get_running_loop().time
        self._outcome = Outcome(self._clock())
        self._ended = asyncio.Event()

    async def serve(self, dispatcher: Dispatcher, request: Request) -> Outcome:
        order = pb.WorkOrder(
            packed_tokens=b"".join(pack_tokens([text]) * tokens for text, tokens in request.parts),
            prompt_tokens=request.prompt_tokens,
            sampling=pb.Sampling(max_tokens=request.output_tokens),
        )
        await asyncio.sleep(_HTTP_S)
        dispatcher.submit(state := RequestState(order, self))
        await self._ended.wait()
        worker = dispatcher.workers.get(state.trace.decode_worker or "")
        await asyncio.sleep(_HTTP_S + _TOKEN_WRITE_S * (worker.requests if worker else 0))
        outcome = self._outcome
        outcome.ended_s = self._clock()
        outcome.prompt_tokens, outcome.output_tokens = request.prompt_tokens, len(state.generated)
        outcome.cached_tokens = state.cached_tokens
        outcome.was_split = state.trace.prefill_worker is not None
        return outcome

    def on_token(self, token: int, logprobs: pb.TokenLogprobs | None) -> None:
        if not self._outcome.first_token_s:
            self._outcome.first_token_s = self._clock() + _HTTP_S

    def on_finish(self, reason: FinishReason) -> None:
        self._outcome.status = "completed"
        self._ended.set()

    def on_error(self, error: RequestError) -> None:
        self._outcome.status = "failed" if self._outcome.first_token_s else "rejected"
        self._outcome.error = error.code or str(error)
        self._ended.set()
