"""One router's costs in a large cluster: a placement, the index, a frame, and joining."""

import asyncio
import gc
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.figures import argument_parser, save
from protocol import worker_pb2 as pb
from protocol.block_keys import block_keys, root_key
from protocol.model import ModelSource
from protocol.step_costs import assumed_step_costs
from protocol.stream import RouterEnd
from protocol.tokens import pack_tokens
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.request_state import RequestState
from router.fleet.connections import Connections
from router.settings import RouterSettings, RouterSpec
from tests.support.waiting import eventually
from tests.support.word_model import save_weightless_model
from tests.support.workers import ACCESS, start_worker, worker_spec
from worker.engines.interface import Report

WORKERS = 1000
BLOCKS = 10_000_000
PROMPT_TOKENS = 8000
SPEC = RouterSpec(ModelSource("none"), "none", 131_072, 32, RouterSettings())
_rng = random.Random(0)


def random_tokens(count: int) -> list[int]:
    return _rng.choices(range(100_000), k=count)


def random_keys(count: int) -> list[int]:
    return np.random.default_rng().integers(1 << 64, size=count, dtype=np.uint64).tolist()


def placement_ms(dispatcher: Dispatcher, known: list[int]) -> float:
    """From hashing the prompt to its orders being ready to send."""
    prompt = known + random_tokens(PROMPT_TOKENS - len(known))
    order = pb.WorkOrder(packed_tokens=pack_tokens(prompt), prompt_tokens=len(prompt))
    order.sampling.max_tokens = 256
    state = RequestState(order, listener=None)
    began_s = time.perf_counter()
    dispatcher.submit(state)
    elapsed_s = time.perf_counter() - began_s
    dispatcher.cancel(state)
    return elapsed_s * 1e3


def measure_placement() -> dict[str, float]:
    """Every worker has the system prompt. One has the rest of a conversation, unless it is new."""
    dispatcher = Dispatcher(SPEC, time.monotonic, _rng)
    system_prompt, conversations = random_tokens(2000), []
    load = pb.Load(step_costs=assumed_step_costs(), active_requests=10, context_tokens=50_000)
    before_bytes = psutil.Process().memory_info().rss
    for number in range(WORKERS):
        conversation = system_prompt + random_tokens(5000)
        conversations += [conversation] if number % 5 == 0 else []
        keys = block_keys(conversation, 32, root_key())
        role = "prefill" if number % 3 == 0 else "decode"
        hello = pb.Hello(
            worker_id=str(number),
            node=str(number // 8),
            pool=role,
            role=role,
            layout=pb.KvLayout(block_tokens=32, block_bytes=4 << 20),
            features=[pb.FEATURE_FETCH],
            max_context_tokens=131_072,
            total_blocks=BLOCKS // WORKERS,
            step_tokens=2048,
            max_sequences=512,
        )
        snapshot = pb.Snapshot(keys=keys + random_keys(BLOCKS // WORKERS - len(keys)))
        frame = pb.Frame(hello=hello, snapshot=snapshot, load=load)
        dispatcher.on_frame(dispatcher.add_worker(frame, lambda _: None), frame)
    index_bytes = psutil.Process().memory_info().rss - before_bytes
    figures = {}
    for name, known in (("placement", conversations * 5), ("first_turn", [system_prompt] * 1000)):
        times_ms = [placement_ms(dispatcher, each) for each in known]
        figures |= {f"{name}_p{rank}_ms": np.percentile(times_ms, rank) for rank in (50, 99)}
    began_s = time.perf_counter()
    for worker in dispatcher.workers.values():
        dispatcher.on_frame(worker, pb.Frame(load=load))
    frame_us = (time.perf_counter() - began_s) * 1e6 / WORKERS
    began_s = time.perf_counter()
    dispatcher.tick()
    tick_ms = (time.perf_counter() - began_s) * 1e3
    began_s = time.perf_counter()
    gc.collect()
    return figures | {
        "index_bytes_per_block": index_bytes / BLOCKS,
        "heartbeat_us": frame_us,
        "tick_ms": tick_ms,
        "full_garbage_collection_ms": (time.perf_counter() - began_s) * 1e3,
    }


async def measure_joining(folder: Path) -> dict[str, float]:
    """8 real workers with 1,048,576 tokens cached. They share this event loop with the router."""
    workers = [await start_worker(worker_spec(folder, "decode")) for _ in range(8)]
    for server in workers:
        server.worker._on_report(Report(block_changes=dict.fromkeys(random_keys(32_768), True)))
    dispatcher = Dispatcher(SPEC, time.monotonic, _rng)
    connections = Connections(dispatcher, lambda address: RouterEnd(address, ACCESS))
    turns_s = [time.perf_counter()]

    def has_joined() -> bool:
        turns_s.append(time.perf_counter())
        return sum(len(each.index.keys) for each in dispatcher.workers.values()) == 8 * 32_768

    connections.connect([server.address for server in workers])
    await eventually(has_joined)
    await connections.close()
    for server in workers:
        await server.close()
    return {"join_ms": (turns_s[-1] - turns_s[0]) * 1e3}


def main() -> None:
    output = argument_parser("router_scale", __doc__).parse_args().output
    with tempfile.TemporaryDirectory() as name:
        figures = asyncio.run(measure_joining(save_weightless_model(Path(name))))
    figures |= measure_placement()
    save({key: round(float(value), 2) for key, value in figures.items()}, output)


if __name__ == "__main__":
    main()
