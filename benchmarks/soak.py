"""Ten minutes on a live `sim` cluster: a worker is killed every 20 s, and a tenth of clients leave.

It fails on a wrong or broken stream, and on anything that is still held at the end.
"""

import asyncio
import os
import random
import signal
import sys
import time
from collections import Counter

import aiohttp
import psutil

from benchmarks.figures import argument_parser, save
from benchmarks.sim_cluster import SimCluster, pools, sim_cluster
from tests.support.waiting import wait_until
from tests.support.workers import random_prompt

CLIENTS = 16
KILL_INTERVAL_S = 20
CONFIG = {
    "sim": {"step_ms": 25},
    "router": {"split": "always"},
    # Small, so that the caches are full and evicting within the first minute.
    "pools": pools(2, 2, kv_cache_tokens=32_768),
}
_rng = random.Random(0)


async def client(cluster: SimCluster, ends_s: float, counts: Counter[str]) -> None:
    async with aiohttp.ClientSession() as session:
        while time.monotonic() < ends_s:
            stem = random_prompt(1000, _rng.randrange(20))[: _rng.randrange(1000)]
            body = {
                "prompt": stem + random_prompt(_rng.randint(1, 500), _rng.random()),
                "max_tokens": _rng.randint(1, 200),
                "temperature": _rng.choice([0, 1]),
                "seed": _rng.getrandbits(32),
            }
            patience_s = _rng.expovariate(2) if _rng.random() < 0.1 else None
            counts[await one_stream(cluster, session, body, patience_s, counts)] += 1


async def one_stream(
    cluster: SimCluster,
    session: aiohttp.ClientSession,
    body: dict,
    patience_s: float | None,
    counts: Counter[str],
) -> str:
    tokens, usage = [], {}
    try:
        async with asyncio.timeout(patience_s):
            async for new_tokens, event in cluster.stream(session, body):
                tokens += new_tokens
                usage = event.get("usage") or {}
                counts["migrations"] += event.get("baton", {}).get("migrations", 0)
    except TimeoutError:
        return "left_early" if tokens == cluster.expected(body)[: len(tokens)] else "wrong"
    except aiohttp.ClientError:
        return "broken"
    if usage.get("completion_tokens") != body["max_tokens"]:
        return "broken"
    return "right" if tokens == cluster.expected(body) else "wrong"


async def soak(cluster: SimCluster, seconds: float) -> dict[str, object]:
    counts: Counter[str] = Counter(wrong=0, broken=0)
    ends_s = time.monotonic() + seconds
    clients = asyncio.gather(*(client(cluster, ends_s, counts) for _ in range(CLIENTS)))
    described = await asyncio.to_thread(cluster.live.get, "/v1/cluster")
    router = psutil.Process(described["routers"][0]["pid"])
    # One worker is spared, so that its memory can be followed too.
    spared = psutil.Process(described["workers"][0]["pid"])
    memory_mib: dict[str, list[int]] = {"router": [], "worker": []}
    while time.monotonic() + KILL_INTERVAL_S < ends_s + 1:
        await asyncio.sleep(KILL_INTERVAL_S - (time.monotonic() - ends_s) % KILL_INTERVAL_S)
        workers = await asyncio.to_thread(cluster.live.workers)
        if victims := [each["pid"] for each in workers if each["pid"] != spared.pid]:
            os.kill(_rng.choice(victims), signal.SIGKILL)
            counts["kills"] += 1
        for name, process in (("router", router), ("worker", spared)):
            memory_mib[name].append(process.memory_info().rss >> 20)
    await clients
    return {"seconds": seconds, **counts, "memory_mib_at_each_kill": memory_mib}


def main() -> None:
    parser = argument_parser("soak", __doc__)
    parser.add_argument("--seconds", type=float, default=600)
    arguments = parser.parse_args()
    with sim_cluster(CONFIG) as cluster:
        figures = asyncio.run(soak(cluster, arguments.seconds))
        held = ("active_requests", "used_blocks", "leases")
        # A lease whose reader was killed lasts until its timer ends it.
        wait_until(lambda: not any(w[key] for w in cluster.live.workers() for key in held), 90)
    save(figures, arguments.output)
    sys.exit(bool(figures["wrong"] or figures["broken"]))


if __name__ == "__main__":
    main()
