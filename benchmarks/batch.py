"""An interactive client's TTFT beside `baton batch`, on one simulated prefill and one decode GPU.

The router and the `sim` workers share one process, without Ray. The GPUs are H100s slowed to half
their speed, so that they are the bottleneck and this machine's CPU is not.
For comparison, the same rows are also sent by a client that keeps a fixed number in flight.
"""

import asyncio
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.resources import files
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import psutil

from benchmarks.bare_cluster import Child, next_message
from benchmarks.figures import argument_parser, processor_name, save
from cluster.config.blueprint import draw_blueprint
from cluster.config.file import parse_config
from cluster.tools.batch.input_file import BATCH_PRIORITY
from tests.support.stack import Stack
from tests.support.word_model import save_weightless_model

PROFILE = "llama-3.1-8b-h100"
SLOWDOWN = 2
ROWS = 20_000
FIXED_CONCURRENCY = 512
# For each batch: a row's prompt tokens, the range of its reply's tokens, and the pools' settings.
# The first batch is limited by prefill, and the second by the workers' batch slots.
BATCHES = {
    "long prompts": (2048, (32, 96), {}),
    "long replies": (256, (64, 192), {"max_sequences": 32}),
}
# The interactive client sends these two sizes of prompt in turn, at random times.
INTERACTIVE_PROMPT_TOKENS = (512, 4096)
INTERACTIVE_RATE_RPS = 2
_INTERACTIVE_REPLY_TOKENS = 32


def save_slowed_profile(path: Path) -> None:
    profile = json.loads(
        files("worker.engines.sim").joinpath(f"profiles/{PROFILE}.json").read_text()
    )
    for key in ("decode_ms", "prefill_ms"):
        profile[key] = [(count, SLOWDOWN * ms) for count, ms in profile[key]]
    for key in ("context_token_ns", "attention_ns"):
        profile[key] *= SLOWDOWN
    path.write_text(json.dumps(profile))


async def serve_cluster(pipe: Connection, folder: Path, pool: dict[str, Any]) -> None:
    config = {
        "model": f"{folder}/model",
        "engine": "sim",
        "pools": {"prefill": pool, "decode": pool},
    }
    config["sim"] = {"profile": f"{folder}/profile.json"}
    async with Stack(*draw_blueprint(parse_config(config), 0).pools) as stack:
        pipe.send(stack.url)
        await next_message(pipe)


def completion(rng: random.Random, prompt_tokens: int, reply_tokens: int) -> dict[str, Any]:
    prompt = rng.choices(range(30, 500), k=prompt_tokens)
    return {"prompt": prompt, "max_tokens": reply_tokens, "ignore_eos": True, "temperature": 0}


def batch_bodies(batch: str) -> Iterator[dict[str, Any]]:
    rng, (prompt_tokens, reply_range, _) = random.Random(batch), BATCHES[batch]
    return (completion(rng, prompt_tokens, rng.randint(*reply_range)) for _ in range(ROWS))


async def send_fixed_number(pipe: Connection, url: str, batch: str, output: Path) -> None:
    """At the batch's priority. It writes a line for each reply, as `baton batch` does."""
    bodies = batch_bodies(batch)

    async def send_in_turn(session: aiohttp.ClientSession) -> None:
        for body in bodies:
            body["priority"] = BATCH_PRIORITY
            async with session.post(f"{url}/v1/completions", json=body) as response:
                await response.read()
            if response.ok:
                file.write(b"\n")
            else:
                await asyncio.sleep(1)

    with open(output, "wb", buffering=0) as file:  # noqa: ASYNC230, PTH123
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(send_in_turn(session) for _ in range(FIXED_CONCURRENCY)))


async def interactive_ttfts_ms(url: str, seconds: float) -> dict[int, list[float]]:
    rng = random.Random(0)
    ttfts_ms: dict[int, list[float]] = {tokens: [] for tokens in INTERACTIVE_PROMPT_TOKENS}

    async def send(session: aiohttp.ClientSession, tokens: int) -> None:
        body = json.dumps(completion(rng, tokens, _INTERACTIVE_REPLY_TOKENS) | {"stream": True})
        sent_s = time.monotonic()
        async with session.post(f"{url}/v1/completions", data=body) as response:
            await response.content.readline()
            ttfts_ms[tokens].append((time.monotonic() - sent_s) * 1e3)
            await response.read()

    # The same arrival times in every run.
    times_s = np.sort(
        np.random.default_rng(0).uniform(0, seconds, int(seconds * INTERACTIVE_RATE_RPS))
    )
    async with (
        aiohttp.ClientSession(raise_for_status=True) as session,
        asyncio.TaskGroup() as tasks,
    ):
        started_s = time.monotonic()
        for number, at_s in enumerate(times_s):
            await asyncio.sleep(started_s + at_s - time.monotonic())
            tasks.create_task(send(session, INTERACTIVE_PROMPT_TOKENS[number % 2]))
    return ttfts_ms


def measure(url: str, cluster: Child, output: Path, seconds: float) -> dict[str, Any]:
    def rows_done() -> int:
        return output.read_bytes().count(b"\n") if output.exists() else 0

    process = psutil.Process(cluster.pid)
    process.cpu_percent()
    rows, started_s = rows_done(), time.monotonic()
    ttfts_ms = asyncio.run(interactive_ttfts_ms(url, seconds))
    figures = {
        "rows_per_s": round((rows_done() - rows) / (time.monotonic() - started_s), 1),
        "cluster_cpu_percent": round(process.cpu_percent()),
        "load_average": round(os.getloadavg()[0], 1),
    }
    for tokens, values in ttfts_ms.items():
        p50, p95 = np.percentile(values, [50, 95]).round().tolist()
        figures[f"ttft_ms_{tokens}_tokens"] = {"p50": p50, "p95": p95, "requests": len(values)}
    return figures


def run(folder: Path, batch: str | None, is_fixed: bool, options: Any) -> dict[str, Any]:
    """On a new cluster, so that no run finds another's prompts cached."""
    pool = BATCHES[batch][2] if batch else {}
    cluster, output = Child(serve_cluster, folder, pool), folder / "out.jsonl"
    url = cluster.hear()
    output.unlink(missing_ok=True)
    sender: Any = None
    try:
        if batch and is_fixed:
            sender = Child(send_fixed_number, url, batch, output)
        elif batch:
            with (rows := folder / "in.jsonl").open("w") as file:
                for number, body in enumerate(batch_bodies(batch)):
                    row = {"custom_id": str(number), "url": "/v1/completions", "body": body}
                    print(json.dumps(row), file=file)
            command = ["batch", str(rows), "-o", str(output), "--url", url]
            sender = subprocess.Popen([sys.executable, "-m", "cluster.cli", *command])
            while not output.exists() and sender.poll() is None:
                time.sleep(0.2)
        time.sleep(options.warm_up if batch else 0)
        return measure(url, cluster, output, options.seconds)
    finally:
        for process in filter(None, (sender, cluster)):
            process.kill()


def main() -> None:
    parser = argument_parser("batch", __doc__)
    parser.add_argument("--seconds", type=float, default=50, help="how long each run is measured")
    parser.add_argument("--warm-up", type=float, default=12, help="the seconds before that")
    options = parser.parse_args()
    figures: dict[str, Any] = {
        "processor": processor_name(),
        "profile": PROFILE,
        "slowdown": SLOWDOWN,
    }
    with tempfile.TemporaryDirectory() as name:
        save_weightless_model((folder := Path(name)) / "model", max_position_embeddings=8192)
        save_slowed_profile(folder / "profile.json")
        figures["quiet"] = run(folder, None, False, options)
        for batch in BATCHES:
            figures[batch] = {
                "baton batch": run(folder, batch, False, options),
                f"{FIXED_CONCURRENCY} in flight": run(folder, batch, True, options),
            }
    save(figures, options.output)


if __name__ == "__main__":
    main()
