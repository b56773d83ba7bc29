"""Real workers in the test's own process, and a bare router's end of their stream."""

import asyncio
import itertools
import random
from dataclasses import dataclass, field

from cluster.config.blueprint import ROLES
from kvtransfer.settings import TransferSettings
from protocol import worker_pb2 as pb
from protocol.model import ModelLimits, ModelSource
from protocol.rpc import Access
from protocol.stream import RouterEnd
from protocol.tokens import pack_tokens
from tests.support.waiting import eventually
from worker.engines.sim.settings import SimSettings
from worker.server import WorkerServer, WorkerSpec
from worker.settings import Batching, EngineSpec, PoolSettings

ACCESS = Access("the test cluster's secret")
BLOCK_TOKENS = 16
_order_ids = itertools.count(1 << 40)


def worker_spec(folder, role, engine="sim", *, transfer=None, pool=None, **engine_fields):
    fields = {
        "batching": Batching(step_tokens=64, max_sequences=16),
        "max_context_tokens": ModelLimits.read(folder).max_context_tokens,
        "block_tokens": BLOCK_TOKENS,
        "sim": SimSettings(step_ms=0, prefill_tokens_per_s=1e9),
    }
    spec = EngineSpec(
        name=engine,
        model=ModelSource(str(folder)),
        pool=PoolSettings(role=role, **{"kv_cache_tokens": 8192} | (pool or {})),
        **fields | engine_fields,
    )
    return WorkerSpec(role, spec, TransferSettings(**transfer or {}))


async def start_worker(spec):
    server = WorkerServer(spec, ROLES[spec.engine.pool.role], "127.0.0.1", ACCESS)
    await server.start()
    return server


def random_prompt(length, seed=0):
    rng = random.Random(f"{length} {seed}")
    return [rng.randrange(30, 500) for _ in range(length)]


def make_order(prompt, generated=(), *, prefill_only=False, ticket=b"", cache_salt="", **sampling):
    return pb.WorkOrder(
        order_id=next(_order_ids),
        packed_tokens=pack_tokens([*prompt, *generated]),
        prompt_tokens=len(prompt),
        prefill_only=prefill_only,
        ticket=ticket,
        cache_salt=cache_salt,
        sampling=pb.Sampling(**{"max_tokens": 12} | sampling),
    )


def is_idle(load):
    waiting = (load.active_requests, load.queued_tokens, load.wanted_blocks)
    return not any((*waiting, load.used_blocks, load.leases))


@dataclass
class Outcome:
    order_id: int
    starts: list = field(default_factory=list)
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    ending: pb.Ending | None = None


class WorkerClient:
    """Sends orders to one worker, and keeps everything that it answers."""

    def __init__(self, server, access=ACCESS):
        self.server = server
        self.frames = []
        self.cached_keys = set()
        self._outcomes = {}
        self._stream = RouterEnd(server.address, access)
        self.send = self._stream.send
        self.task = asyncio.create_task(self._stream.run(self._on_frame))

    @property
    def load(self):
        return self.server.worker.load()

    def start(self, order):
        outcome = self._outcomes[order.order_id] = Outcome(order.order_id)
        self.send(pb.Command(start=order))
        return outcome

    async def run(self, order):
        outcome = self.start(order)
        await eventually(lambda: outcome.ending is not None or self.task.done())
        assert not self.task.done(), self.task.exception()
        return outcome

    async def wait_until_idle(self):
        await eventually(lambda: is_idle(self.load))

    async def close(self):
        self.task.cancel()
        await asyncio.gather(self.task, return_exceptions=True)

    def _on_frame(self, frame):
        self.frames.append(frame)
        if frame.HasField("snapshot"):
            self.cached_keys = set(frame.snapshot.keys)
        for event in frame.events:
            self.cached_keys = self.cached_keys - set(event.removed) | set(event.stored)
        for start in frame.starts:
            self._outcomes[start.order_id].starts.append(start)
        for order_id, token in zip(frame.order_ids, frame.token_ids, strict=True):
            assert self._outcomes[order_id].ending is None, "a token came after the ending"
            self._outcomes[order_id].tokens.append(token)
        for logprobs in frame.logprobs:
            self._outcomes[frame.order_ids[logprobs.token_index]].logprobs.append(logprobs)
        for ending in frame.endings:
            assert self._outcomes[ending.order_id].ending is None, "an order ended twice"
            self._outcomes[ending.order_id].ending = ending


async def hand_off(prefill, decode, prompt, **options):
    """The two orders of a split request, sent as a router would."""
    first = await prefill.run(make_order(prompt, prefill_only=True, **options))
    assert first.ending.reason == pb.Ending.HANDED_OFF
    rest = await decode.run(make_order(prompt, first.tokens, ticket=first.ending.ticket, **options))
    if not rest.starts[0].transferred_tokens:
        prefill.send(pb.Command(release=first.order_id))
    return first, rest
