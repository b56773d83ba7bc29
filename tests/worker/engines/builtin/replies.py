"""Orders run through the real scheduler and runner, with no worker around them."""

import json
import time
from dataclasses import dataclass, field

from protocol import worker_pb2 as pb
from tests.support.workers import make_order
from tests.worker.engines.builtin.helpers import ON_GPU, make_spec
from worker.engines.builtin.threaded import ThreadedRunner
from worker.engines.paged.scheduler import Scheduler

EOS = 2
DEVICES = {"params": [0, 1] if ON_GPU else [0], "ids": lambda gpus: "gpu" if gpus else "cpu"}


@dataclass
class Reply:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    start: pb.OrderStart | None = None
    ending: pb.Ending | None = None


def guided(grammar, prompt=(7, 8, 9), generated=(), **sampling):
    """`grammar` has one field of `Grammar`. A schema may be given as an object."""
    order = make_order(prompt, generated, **{"stop_token_ids": [EOS], "max_tokens": 200} | sampling)
    [(kind, source)] = grammar.items()
    setattr(order.grammar, kind, json.dumps(source) if isinstance(source, dict) else source)
    return order


async def one_at_a_time(scheduler, runner):
    while plan := scheduler.plan():
        yield scheduler.apply(await runner.run(plan.chunks))


class Bench:
    def __init__(self, folder, **fields):
        self.folder = folder
        self.spec = make_spec(folder, **{"dtype": "float32"} | fields)
        self.runner = ThreadedRunner(self.spec)

    async def open(self):
        self.info = await self.runner.open()
        return self

    async def run(self, *orders, blocks=None, batching=None, steps=one_at_a_time):
        blocks = blocks or self.info.memory.total_blocks
        batching = batching or self.spec.batching
        self.scheduler = Scheduler(blocks, self.spec.block_tokens, batching, time.monotonic, None)
        for order in orders:
            sequence = self.scheduler.add(order, None)
            if not sequence.is_prepared:
                await self.runner.prepare(sequence.history)
                sequence.is_prepared = True
        replies = {order.order_id: Reply() for order in orders}
        async for report in steps(self.scheduler, self.runner):
            for start in report.starts:
                replies[start.order_id].start = start
            for order_id, token, logprobs in report.tokens:
                replies[order_id].tokens.append(token)
                replies[order_id].logprobs.append(logprobs)
            for ending in report.endings:
                replies[ending.order_id].ending = ending
        return list(replies.values())
