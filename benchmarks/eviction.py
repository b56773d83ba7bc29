"""Simulated: the hit rate of Baton's eviction policy beside LRU's, on several workloads and sizes.

It runs the real block pools and the router's record of evicted prefixes, but no steps and no
clock, so that a case takes seconds. Each request goes to a worker with the longest prefix, except
for a share that goes to a random worker and fetches the prefix, as load balancing would have it.
"""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from unittest import mock

from benchmarks.figures import argument_parser, processor_name, save
from cluster.tools.traffic.request import Request, text_ids
from cluster.tools.traffic.trace_file import read_trace
from cluster.tools.traffic.workloads import AGENT, WORKLOADS
from protocol.block_keys import block_keys
from protocol.tokens import pack_tokens
from router.fleet.evicted_prefixes import EvictedPrefixes
from worker.engines.paged.block_pool import BlockPool
from worker.engines.paged.eviction import lifetimes
from worker.engines.paged.eviction.lifetimes import BlockKind, Lifetimes, kinds_of
from worker.engines.paged.eviction.queue import EvictionQueue

WORKERS = 8
BLOCK_TOKENS = 256
MOVED_SHARE = 0.2
REQUESTS = 6000
DOCUMENTS = 5000
SIZES = (1 << 16, 1 << 18, 1 << 20, 1 << 22)

# The keys of a request's full blocks, how many of them are its prompt's, and the prompt's tokens.
Blocks = tuple[list[int], int, int]


def equal_lifetimes(_: Lifetimes) -> list[float]:
    return [1.0] * len(BlockKind)


def touch(queue: EvictionQueue, keys: Sequence[int]) -> None:
    queue.rank(keys, [BlockKind.LENT] * len(keys))


@contextmanager
def lru() -> Iterator[None]:
    """With equal lifetimes, and a lent prefix treated like any other, the policy is LRU."""
    with (
        mock.patch.object(Lifetimes, "current", equal_lifetimes),
        mock.patch.object(EvictionQueue, "rank_lent", touch),
    ):
        yield


def as_blocks(requests: Sequence[Request]) -> list[Blocks]:
    """As in the planner, a reply is made of token 0, so the next turn does not repeat it."""
    converted = []
    for request in requests:
        parts = (*request.parts, (0, request.output_tokens))
        packed = b"".join(pack_tokens([text]) * tokens for text, tokens in parts)
        keys = block_keys(memoryview(packed).cast("I"), BLOCK_TOKENS, 0)
        converted.append((keys, request.prompt_tokens // BLOCK_TOKENS, request.prompt_tokens))
    return converted


def hit_rate(requests: Sequence[Blocks], cache_tokens: int) -> float:
    rng, total_blocks = random.Random(0), cache_tokens // BLOCK_TOKENS
    pools = [BlockPool(total_blocks) for _ in range(WORKERS)]
    evicted = EvictedPrefixes()
    evicted.total_blocks = WORKERS * total_blocks
    hit_blocks = 0
    for all_keys, prompt_blocks, _ in requests:
        keys = all_keys[:total_blocks]
        found = {pool: pool.match(keys[:prompt_blocks]) for pool in pools}
        most = max(map(len, found.values()))
        hit_blocks += most
        holder = rng.choice([pool for pool in pools if len(found[pool]) == most])
        other = rng.choice(pools)
        pool = other if rng.random() < MOVED_SHARE else holder
        if len(found[pool]) < most:
            holder.retain(found[holder], is_hit=True)
            holder.evictable.rank_lent(keys[:most])
            holder.release(found[holder])
        pool.retain(found[pool], is_hit=True)
        new_blocks = pool.allocate(len(keys) - len(found[pool]))
        pool.commit(new_blocks, keys[len(found[pool]) :])
        reused_blocks = evicted.reused_blocks(keys[:prompt_blocks], most)
        pool.rank(keys, kinds_of(len(keys), prompt_blocks, reused_blocks))
        pool.release(found[pool] + new_blocks)
        evicted.add([key for key, is_stored in pool.take_changes().items() if not is_stored])
    return round(hit_blocks * BLOCK_TOKENS / sum(tokens for *_, tokens in requests), 4)


def request_of(at_s: float, parts: Sequence[tuple[int, int]]) -> Request:
    return Request(at_s, tuple(parts), sum(tokens for _, tokens in parts), output_tokens=256)


def documents(requests_per_set: int) -> Iterator[Request]:
    """Questions on documents of 2k to 13k tokens with Zipf's popularity, which are all replaced
    after that many requests."""
    rng = random.Random(0)
    weights = list(accumulate(rank**-0.9 for rank in range(1, DOCUMENTS + 1)))
    for number, rank in enumerate(rng.choices(range(DOCUMENTS), cum_weights=weights, k=REQUESTS)):
        document = REQUESTS + 1 + number // requests_per_set * DOCUMENTS + rank
        yield request_of(number, [(document, 2048 + rank % 23 * 512), (number + 1, 1024)])


def two_turns() -> list[Request]:
    """The worst case for a policy that favours reuse: whatever has come back never does again."""
    rng, ids = random.Random(0), text_ids()
    requests = []
    for at_s in accumulate(rng.expovariate(1) for _ in range(REQUESTS // 2)):
        first = [(next(ids), rng.randrange(2048, 12_288))]
        second = [*first, (next(ids), 512)]
        requests += [request_of(at_s, first), request_of(at_s + rng.expovariate(1 / 300), second)]
    return sorted(requests, key=lambda each: each.at_s)


SYNTHETIC: dict[str, Callable[[], Sequence[Request]]] = {
    "agent": lambda: AGENT.requests(REQUESTS, per_s=20),
    "rag": lambda: WORKLOADS["rag"].requests(REQUESTS // 4, per_s=20),
    "popular documents": lambda: list(documents(REQUESTS)),
    "changing documents": lambda: list(documents(REQUESTS // 8)),
    "two turns": two_turns,
}


def compare(requests: Sequence[Request], sizes: Sequence[int]) -> dict[int, dict[str, float]]:
    blocks, figures = as_blocks(requests), {}
    for tokens in sizes:
        with lru():
            baseline = hit_rate(blocks, tokens)
        figures[tokens] = {"lru": baseline, "baton": hit_rate(blocks, tokens)}
    return figures


def sensitivity(requests: Sequence[Request]) -> dict[str, list[float]]:
    """The hit rates at 1,048,576 tokens a worker, with each constant halved and doubled."""
    blocks, figures = as_blocks(requests), {}
    for name in ("LATE_SHARE", "PRIORS", "PRIOR_HITS", "HALF_LIFE", "SHORTEST", "LONGEST"):
        usual, figures[name] = getattr(lifetimes, name), []
        for factor in (0.5, 2):
            if name == "PRIORS":
                changed = usual | {BlockKind.REUSED: usual[BlockKind.REUSED] * factor}
            else:
                changed = usual * factor
            with mock.patch.object(lifetimes, name, changed):
                figures[name].append(hit_rate(blocks, 1 << 20))
    return figures


def step_path_costs() -> dict[str, float]:
    """In a full pool of 32,768 blocks, which is a million tokens at the default block size."""
    pool, blocks, rounds = BlockPool(1 << 15), 128, 2048
    kinds = kinds_of(blocks, prompt_blocks=120, reused_blocks=60)
    allocating_s = releasing_s = 0.0
    for number in range(rounds):
        keys = list(range(number * blocks, (number + 1) * blocks))
        began_s = time.process_time()
        taken = [pool.allocate(1)[0] for _ in keys]
        allocating_s += time.process_time() - began_s
        pool.commit(taken, keys)
        began_s = time.process_time()
        pool.rank(keys, kinds)
        pool.release(taken)
        releasing_s += time.process_time() - began_s
    return {
        "allocating one block, us": round(allocating_s / rounds / blocks * 1e6, 1),
        "releasing a request of 128 blocks, us": round(releasing_s / rounds * 1e6),
    }


def main() -> None:
    parser = argument_parser("eviction", __doc__)
    parser.add_argument("traces", type=Path, nargs="+", help="such as conversation_trace.jsonl")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="tokens a worker")
    arguments = parser.parse_args()
    figures = {path.name: compare(read_trace(path), arguments.sizes) for path in arguments.traces}
    figures |= {name: compare(make(), arguments.sizes) for name, make in SYNTHETIC.items()}
    costs = {"processor": processor_name(), **step_path_costs()}
    varied = sensitivity(read_trace(arguments.traces[0]))
    save(
        {"hit rates": figures, "constants halved and doubled": varied, "costs": costs},
        arguments.output,
    )


if __name__ == "__main__":
    main()
