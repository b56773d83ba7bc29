"""Takes docs/status-page.png: `python -m tests.router.observability.page.screenshot`.

It shows a live cluster of `sim` workers that grows as its load rises.
"""

import asyncio
import random
import subprocess
import tempfile
import time
from pathlib import Path

import aiohttp

from tests.support.browser import open_tab
from tests.support.cluster import run_cluster
from tests.support.observed import require_program

PICTURE = Path(__file__).parents[4] / "docs/status-page.png"
CONFIG = {
    "engine": "sim",
    "served_name": "SmolLM2 on the sim engine",
    "sim": {"step_ms": 22, "prefill_tokens_per_s": 8000},
    "router": {"min_replicas": 2, "split": "always"},
    "pools": {
        "prefill": {"role": "prefill", "max_replicas": 3, "kv_cache_tokens": 65536},
        "decode": {"role": "decode", "max_replicas": 3, "kv_cache_tokens": 65536},
    },
}
LOAD_S = 85


async def offer_load(url):
    """Prompts that share one of a few beginnings, at a rate that rises from 4 to 9 a second."""
    rng, began_s = random.Random(0), time.monotonic()
    beginnings = [rng.choices(range(30, 500), k=640) for _ in range(4)]

    async def ask():
        prompt = rng.choice(beginnings) + rng.choices(range(30, 500), k=rng.randrange(200, 1600))
        body = {"prompt": prompt, "max_tokens": rng.randrange(80, 280), "ignore_eos": True}
        await (await http.post("/v1/completions", json=body)).read()

    connector = aiohttp.TCPConnector(limit=0)
    async with (
        aiohttp.ClientSession(url, connector=connector) as http,
        asyncio.TaskGroup() as tasks,
    ):
        while True:
            tasks.create_task(ask())
            await asyncio.sleep(rng.expovariate(min(9, 4 + (time.monotonic() - began_s) / 6)))


async def photograph(url):
    load = asyncio.create_task(offer_load(url))
    await asyncio.sleep(LOAD_S)
    async with open_tab(f"{url}/status") as tab:
        await tab.wait_for("#pools", "Latest hand-offs")
        await tab.submit("#prompt", "Explain how a relay team passes the baton.")
        await tab.wait_for("#path", "Router")
        await tab.resize(1360, await tab.evaluate("document.body.offsetHeight"))
        PICTURE.write_bytes(await tab.screenshot())
    load.cancel()


if __name__ == "__main__":
    require_program("pngquant", "pngquant")
    with tempfile.TemporaryDirectory() as folder, run_cluster(Path(folder), CONFIG) as cluster:
        asyncio.run(photograph(cluster.url))
    subprocess.run(["pngquant", "--force", "--nofs", "--ext=.png", PICTURE], check=True)
