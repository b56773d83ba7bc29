"""A cluster in virtual time whose tokens depend on its KV, and the faults that can befall it."""

import asyncio
import dataclasses
import functools
import itertools
import random

from cluster.tools.simulation.members import SimulatedRouter, SimulatedWorker
from cluster.tools.simulation.network import Network
from cluster.tools.simulation.virtual_time import simulate
from kvtransfer.settings import TransferSettings
from protocol import worker_pb2 as pb
from protocol.logs import silenced
from protocol.model import ModelSource
from protocol.tokens import pack_tokens
from router.dispatch.request_state import RequestState
from router.settings import RouterSettings, RouterSpec, SloSettings
from router.tenants.settings import TenantSettings
from tests.support.workers import is_idle
from worker.engines.paged.engine import PagedEngine
from worker.engines.paged.runner import Chunk
from worker.engines.sim.model import SimModel
from worker.engines.sim.runner import SimRunner
from worker.engines.sim.settings import SimSettings
from worker.server import WorkerSpec
from worker.settings import Batching, EngineSpec, PoolSettings

BLOCK_TOKENS = 16
WORDS = range(100, 400)
# A worker dies as soon as it computes this token.
POISON = 7
_TOKENS_PER_GIB = 8192
# gRPC's keepalive ends a connection that has been silent this long.
_KEEPALIVE_S = 20


def in_virtual_time(test):
    """Makes an async test a plain one that runs on the simulated clock."""

    @functools.wraps(test)
    def run(*arguments, **keywords):
        async def main():
            async with asyncio.timeout(3600):
                await test(*arguments, **keywords)

        with silenced():
            simulate(main())

    return run


def now_s():
    return asyncio.get_running_loop().time()


async def until(condition):
    while not condition():  # noqa: ASYNC110 (virtual time)
        await asyncio.sleep(0.002)


def undisturbed(prompt, sampling, words=WORDS, block_tokens=BLOCK_TOKENS):
    """The reply of one worker with nothing else to do."""
    blocks = list(range((len(prompt) + sampling.max_tokens) // block_tokens + 1))
    model = SimModel(len(blocks), block_tokens, words)
    reply = model.run([Chunk(prompt, 0, blocks, sampling)])
    while len(reply) < sampling.max_tokens and reply[-1] not in sampling.stop_token_ids:
        reply += model.run([Chunk(reply[-1:], len(prompt) + len(reply) - 1, blocks, sampling)])
    return reply


class FaultyNetwork(Network):
    """As over TCP, what is sent across a cut is held back, and arrives if the cut is mended."""

    def __init__(self, link_gb_per_s, rng):
        super().__init__(link_gb_per_s)
        self.jitter_s = 0
        # Of the messages between workers, whose calls have deadlines.
        self.loss = 0
        self._rng = rng
        self._cuts = []
        self._held = []

    def send(self, sender, receiver, deliver):
        if self.is_cut(sender, receiver):
            self._held.append((sender, receiver, deliver))
        elif self.jitter_s and self._rng.random() < 0.1:
            asyncio.get_running_loop().call_later(self._rng.uniform(0, self.jitter_s), deliver)
        else:
            super().send(sender, receiver, deliver)

    async def hop(self, sender, receiver):
        if self.loss and self._rng.random() < self.loss:
            await asyncio.sleep(4)
        await super().hop(sender, receiver)

    def is_cut(self, *ends):
        return any(cut <= set(ends) for cut in self._cuts)

    def cut(self, *ends):
        """Between two members, or around one. Returns the function that mends it."""
        self._cuts.append(cut := set(ends))

        def mend():
            self._cuts.remove(cut)
            held, self._held = self._held, []
            for message in held:
                self.send(*message)

        return mend


class FaultyRunner(SimRunner):
    def __init__(self, spec, on_poison, overlaps):
        super().__init__(spec, WORDS, vocab_size=512)
        self.halts = 0
        self.fails = False
        self._on_poison = on_poison
        # A mixture of experts calibrates itself with many different tokens.
        self._can_be_poisoned = not spec.timing.expert_fraction
        self._overlaps = overlaps
        self._device = asyncio.Lock()
        self._drawn = []

    async def open(self):
        return dataclasses.replace(await super().open(), overlaps=self._overlaps)

    async def run(self, chunks):
        async with self._device:
            for chunk in chunks:
                if chunk.tokens[0] < 0:
                    chunk.tokens = [self._drawn[~chunk.tokens[0]]]
            drawn = await self._run(chunks)
            self._drawn = drawn.tokens
            return drawn

    async def _run(self, chunks):
        if self._can_be_poisoned and any(POISON in chunk.tokens for chunk in chunks):
            await asyncio.sleep(0.002)
            self._on_poison()
            await asyncio.Future()
        drawn = await super().run(chunks)
        while self.halts:  # noqa: ASYNC110 (virtual time)
            await asyncio.sleep(0.1)
        if self.fails:
            raise MemoryError("the device failed")
        return drawn


class Call:
    """A client. It fails the test at the first token that is wrong, and at a second ending."""

    def __init__(self, router, prompt, order, expected):
        self.router, self.prompt, self.expected = router, prompt, expected
        self.state = RequestState(order, self)
        self.sent_s = now_s()
        self.times_s = []
        self.error = None
        self.faults = []
        self.ended = asyncio.Event()
        router.dispatcher.submit(self.state)

    @property
    def trace(self):
        return self.state.trace

    @property
    def longest_gap_s(self):
        return max(b - a for a, b in itertools.pairwise(self.times_s))

    def on_token(self, token, _logprobs):
        if self.ended.is_set() or self.expected[len(self.times_s) :][:1] != [token]:
            self.faults.append(f"token {len(self.times_s)} is wrong")
        self.times_s.append(now_s())

    def on_finish(self, _reason):
        if len(self.times_s) != len(self.expected):
            self.faults.append("it finished with tokens missing")
        self._end()

    def on_error(self, error):
        self.error = error
        self._end()

    def leave(self):
        if not self.ended.is_set():
            self.router.dispatcher.cancel(self.state)
            self._end()

    async def done(self):
        await self.ended.wait()
        assert not self.faults
        return self

    async def succeeded(self):
        assert (await self.done()).error is None
        return self

    def _end(self):
        if self.ended.is_set():
            self.faults.append("it ended twice")
        self.ended_s = now_s()
        self.ended.set()


class Cluster:
    def __init__(
        self, *, seed=0, link_gb_per_s=50, transfer=None, slo=None, tenants=(), pools=None, **router
    ):
        self.rng = random.Random(seed)
        self.network = FaultyNetwork(link_gb_per_s, self.rng)
        self.workers, self.routers = {}, []
        self.deaths = 0
        # Whether workers that start from now on plan a step ahead, as `builtin` does.
        self.overlaps = False
        self._transfer = TransferSettings(**transfer or {})
        self._spec = RouterSpec(
            ModelSource("sim"),
            "sim",
            1 << 20,
            BLOCK_TOKENS,
            RouterSettings(**router),
            SloSettings(**slo or {}),
            tenants=tuple(TenantSettings(name, "unused") for name in tenants),
            pools=pools or {},
        )
        self._numbers = itertools.count()
        self._tasks = set()

    async def start(self, *roles, routers=1, **pool):
        for role in roles:
            await self.add_worker(role, **pool)
        for _ in range(routers):
            self.add_router()
        await asyncio.sleep(0.3)
        return self

    async def add_worker(
        self,
        role,
        *,
        name=None,
        kv_cache_tokens=1 << 16,
        max_context_tokens=1 << 16,
        step_tokens=512,
        max_sequences=64,
        revision="",
        host_tokens=0,
        profile=None,
        **timing,
    ):
        role_batching = {
            "prefill": Batching(step_tokens, max_sequences // 2),
            "decode": Batching(max(step_tokens // 4, max_sequences), max_sequences),
        }
        engine = EngineSpec(
            name="sim",
            model=ModelSource("sim", revision),
            pool=PoolSettings(
                role=role,
                kv_cache_tokens=kv_cache_tokens,
                host_kv_cache_gib=host_tokens / _TOKENS_PER_GIB or None,
            ),
            batching=Batching(step_tokens, max_sequences),
            max_context_tokens=max_context_tokens,
            block_tokens=BLOCK_TOKENS,
            sim=SimSettings(**{"step_ms": 10, "prefill_tokens_per_s": 10_000} | timing),
            profile=profile,
            role_batching=role_batching if role == "auto" else {},
        )
        return await self.restart(WorkerSpec(name or role, engine, self._transfer))

    async def restart(self, spec):
        worker_id = f"{spec.pool_name}-{next(self._numbers)}"
        runner = FaultyRunner(spec.engine, lambda: self.kill(worker_id), self.overlaps)

        def build_engine(engine_spec, exchange):
            return PagedEngine(engine_spec, exchange, runner)

        member = SimulatedWorker(worker_id, spec, build_engine, self.network, self.rng)
        member.runner = runner
        await member.start()
        self.workers[worker_id] = member
        for router in self.routers:
            router.discover()
        return worker_id

    def add_router(self):
        router = SimulatedRouter(
            f"router-{next(self._numbers)}", self._spec, self.network, self.rng
        )
        self.routers.append(router)
        router.discovery = self.spawn(self._discover(router))
        return router

    def call(self, prompt, max_tokens=20, *, router=None, order=None, expected=None, **sampling):
        order = pb.WorkOrder(
            packed_tokens=pack_tokens(prompt),
            prompt_tokens=len(prompt),
            sampling=pb.Sampling(max_tokens=max_tokens, **sampling),
            **order or {},
        )
        expected = expected or undisturbed(prompt, order.sampling)
        return Call(router or self.routers[0], prompt, order, expected)

    def change_role(self, worker_id):
        member = self.workers[worker_id]
        role = "decode" if member.worker.hello.role == "prefill" else "prefill"
        member.take_role({worker_id: role})

    def load(self, worker_id):
        return self.workers[worker_id].worker.load()

    def computed_tokens(self):
        return sum(self.load(each).computed_prompt_tokens for each in self.workers)

    def spawn(self, coroutine):
        self._tasks.add(task := asyncio.create_task(coroutine))
        return task

    # ---- Faults ----

    def kill(self, worker_id):
        if (member := self.workers.pop(worker_id, None)) is not None:
            self.deaths += 1
            self.spawn(member.close())

    def kill_router(self, router):
        self.routers.remove(router)
        router.discovery.cancel()
        # Its last words never leave it.
        self.network.cut(router.id)
        self.spawn(router.connections.close())

    async def drain(self, worker_id):
        draining = self.spawn(self.workers[worker_id].drain())
        # A worker that is killed meanwhile has no process left to drain.
        await until(lambda: draining.done() or worker_id not in self.workers)
        if not draining.cancel():
            draining.result()
        self.kill(worker_id)

    def cut(self, *ends):
        mend = self.network.cut(*ends)
        keepalive = asyncio.get_running_loop().call_later(_KEEPALIVE_S, self.break_streams, *ends)
        return lambda: (keepalive.cancel(), mend())

    def break_streams(self, *ends):
        """What is in flight on them is lost."""
        for router in self.routers:
            for address, stream in router.streams.items():
                if set(ends) <= {router.id, address}:
                    stream.broken.set()

    def hang(self, worker_id):
        """Its step does not end, but its event loop lives. Returns the function that ends that."""
        runner = self.workers[worker_id].runner
        runner.halts += 1
        return lambda: setattr(runner, "halts", runner.halts - 1)

    def freeze(self, worker_id):
        mend, go_on = self.cut(worker_id), self.hang(worker_id)
        return lambda: (mend(), go_on())

    # ---- What must hold ----

    def leftovers(self):
        """What is still held or booked. With no traffic, nothing should be."""
        found = [
            f"{each} has load"
            for each in self.workers
            if not is_idle(load := self.load(each)) or load.context_tokens or load.pause_share
        ]
        for router in self.routers:
            dispatcher = router.dispatcher
            if dispatcher.open_orders or dispatcher.waiting_requests or dispatcher.waiting_tokens:
                found.append(f"{router.id} has requests")
            for view in dispatcher.workers.values():
                is_free = view.free_blocks == view.hello.total_blocks
                if view.requests or view.queued_tokens or view.context_tokens or not is_free:
                    found.append(f"{router.id} has load booked on {view.id}")
                member = self.workers.get(view.id)
                truth = member and member.worker.snapshot()
                index = (set(view.index.keys), set(view.index.host_keys))
                if member is None or index != (set(truth.keys), set(truth.host_keys)):
                    found.append(f"{router.id} has a wrong index of {view.id}")
                groups = [g.hello for g in dispatcher.fleet.groups.values() if view in g.members]
                if member and [each.role for each in groups] != [member.worker.hello.role]:
                    found.append(f"{router.id} has {view.id} in a wrong role")
        return found

    async def settle(self, within_s=1):
        deadline_s = now_s() + within_s
        while self.leftovers() and now_s() < deadline_s:  # noqa: ASYNC110 (virtual time)
            await asyncio.sleep(0.1)
        assert not self.leftovers()

    @staticmethod
    async def _discover(router):
        while True:
            router.discover()
            await asyncio.sleep(1)
