"""Runs a workload at each of several rates or concurrencies."""

import asyncio
import resource
from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp

from cluster.tools.bench.client import Client, Endpoint, error_message
from cluster.tools.endpoint_url import base_url
from cluster.tools.report.output import Progress
from cluster.tools.report.report import Report, Run, number
from cluster.tools.traffic.drive import drive
from cluster.tools.traffic.summary import GOODPUT_ATTAINMENT
from cluster.tools.traffic.traffic import Load, Traffic, describe_objectives
from protocol.errors import SetupError
from router.settings import SloSettings

_CONNECT_TIMEOUT_S = 10
_SILENCE_TIMEOUT_S = 600


@dataclass(frozen=True)
class Target:
    url: str
    # None: the first that the server lists.
    model: str | None = None
    api_key: str | None = None
    token_ids: bool = False


def bench(target: Target, traffic: Traffic, loads: Sequence[Load], slo: SloSettings) -> Report:
    # Each stream is an open file.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    return asyncio.run(sweep(target, traffic, loads, slo))


async def sweep(
    target: Target, traffic: Traffic, loads: Sequence[Load], slo: SloSettings
) -> Report:
    url = base_url(target.url)
    headers = {"Content-Type": "application/json", "X-Baton-Trace": "1"}
    if target.api_key:
        headers["Authorization"] = f"Bearer {target.api_key.strip()}"
    async with aiohttp.ClientSession(
        headers=headers,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(
            sock_connect=_CONNECT_TIMEOUT_S, sock_read=_SILENCE_TIMEOUT_S
        ),
    ) as session:
        endpoint = Endpoint(url, target.model or await _first_model(session, url), target.token_ids)
        runs = [await _run(Client(session, endpoint), traffic, load, slo) for load in loads]
    notes = [f"Workload: {traffic}", describe_objectives(slo)]
    return Report(
        f"Measured: {endpoint.model}", notes, runs, _conclude(runs), warnings=traffic.warnings
    )


async def _run(client: Client, traffic: Traffic, load: Load, slo: SloSettings) -> Run:
    requests = traffic.requests(load)
    progress = Progress(str(load), len(requests))
    outcomes = await drive(requests, client.send, load.concurrency, progress.advance)
    for outcome in outcomes:
        outcome.ttft_objective_s = slo.first_token_s(0)
    run = Run.of(str(load), outcomes, slo.tpot_ms)
    run.details = load.details()
    return run


def _conclude(runs: Sequence[Run]) -> str:
    if not any(run.summary.completed for run in runs):
        return "No request was completed."
    passing = [run for run in runs if run.summary.slo_attainment >= GOODPUT_ATTAINMENT]
    if not passing:
        return f"In no run did {GOODPUT_ATTAINMENT:.0%} of requests meet the SLOs."
    best = max(passing, key=lambda run: run.summary.goodput_rps)
    return f"Best goodput: {number(best.summary.goodput_rps)} requests/s, at {best.label}."


async def _first_model(session: aiohttp.ClientSession, url: str) -> str:
    timeout = aiohttp.ClientTimeout(total=_CONNECT_TIMEOUT_S)
    try:
        async with session.get(f"{url}/models", timeout=timeout) as response:
            if response.status == 200:
                return str((await response.json(content_type=None))["data"][0]["id"])
            hint = "set OPENAI_API_KEY" if response.status in (401, 403) else "give --model"
            cause = f"HTTP {response.status}: {await error_message(response)}; {hint}"
    except (aiohttp.ClientError, TimeoutError) as error:
        cause = str(error) or "no answer"
    except (ValueError, LookupError, TypeError):
        cause = "it lists no model; give --model"
    raise SetupError(f"cannot get {url}/models: {cause}")
