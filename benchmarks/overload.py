"""A live `sim` cluster at up to five times its capacity, and a quiet tenant beside the flood."""

import asyncio
from contextlib import AsyncExitStack

import aiohttp
import numpy as np
import uvloop

from benchmarks.figures import argument_parser, save
from benchmarks.sim_cluster import pools, sim_cluster
from cluster.tools.bench.client import Client, Endpoint
from cluster.tools.traffic.drive import drive
from cluster.tools.traffic.request import Outcome
from cluster.tools.traffic.summary import summarise
from cluster.tools.traffic.workloads import Workload

WORKLOAD = Workload(4096, 32)
SLO = {"ttft_ms": 1500, "tpot_ms": 50}
CONFIG = {
    "sim": {"step_ms": 7, "prefill_tokens_per_s": 22_000},
    "slo": SLO,
    "router": {"split": "always"},
    "pools": pools(2, 1),
    "tenants": [{"name": name, "api_key_env": f"KEY_{name}"} for name in ("loud", "quiet")],
}
# Two prefill workers, each taking a step of 193 ms for a prompt.
CAPACITY_RPS = 2 / (0.007 + 4096 / 22_000)
RUN_S = 30


async def measure(url: str) -> dict[str, object]:
    async def send(tenant: str, rps: float, seconds: float) -> list[Outcome]:
        headers = {"Authorization": f"Bearer key-{tenant}", "Content-Type": "application/json"}
        async with AsyncExitStack() as stack:
            session = aiohttp.ClientSession(
                headers=headers, connector=aiohttp.TCPConnector(limit=0)
            )
            client = Client(
                await stack.enter_async_context(session), Endpoint(f"{url}/v1", "sim", True)
            )
            # Or a reply would lie unread while the client writes other prompts.
            requests = WORKLOAD.requests(round(rps * seconds), rps)
            bodies = await asyncio.to_thread(lambda: {r: client.encode(r) for r in requests})
            outcomes = await drive(requests, lambda request: client.send(request, bodies[request]))
        for outcome in outcomes:
            outcome.ttft_objective_s = SLO["ttft_ms"] / 1e3
        return outcomes

    def p95_ms(outcomes: list[Outcome]) -> float:
        if any(each.status != "completed" for each in outcomes):
            raise RuntimeError("the quiet tenant was refused")
        return round(np.percentile([each.ttft_s for each in outcomes], 95) * 1e3, 1)

    goodput_rps = {}
    for multiple, seconds in ((0.9, RUN_S / 2), (1.1, RUN_S), (5, 2 * RUN_S)):
        outcomes = await send("loud", multiple * CAPACITY_RPS, seconds)
        summary = summarise(outcomes, SLO["tpot_ms"], multiple * CAPACITY_RPS)
        if summary.failed:
            raise RuntimeError(f"requests failed: {summary.errors}")
        goodput_rps[f"{multiple:g}x"] = round(summary.goodput_rps, 2)
    refusals_ms = [(e.ended_s - e.sent_s) * 1e3 for e in outcomes if e.status == "rejected"]
    alone = await send("quiet", 1.5, RUN_S * 2 / 3)
    flood = asyncio.create_task(send("loud", 5 * CAPACITY_RPS, RUN_S))
    await asyncio.sleep(RUN_S / 6)
    beside = await send("quiet", 1.5, RUN_S * 2 / 3)
    await flood
    return {
        "capacity_rps": round(CAPACITY_RPS, 2),
        "goodput_rps": goodput_rps,
        "goodput_at_5x_over_peak": round(goodput_rps["5x"] / max(goodput_rps.values()), 3),
        "refusals": len(refusals_ms),
        "refusal_ms": {
            name: round(np.percentile(refusals_ms, share), 1)
            for name, share in (("p50", 50), ("p99", 99), ("max", 100))
        },
        "quiet_tenant_ttft_p95_ms": {"alone": p95_ms(alone), "beside_a_flood": p95_ms(beside)},
    }


def main() -> None:
    output = argument_parser("overload", __doc__).parse_args().output
    with sim_cluster(CONFIG, env={"KEY_loud": "key-loud", "KEY_quiet": "key-quiet"}) as cluster:
        figures = uvloop.run(measure(cluster.url))
    save(figures, output)


if __name__ == "__main__":
    main()
