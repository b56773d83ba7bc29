"""Runs a smoke test for each model of a configuration, one model at a time."""

import asyncio
import dataclasses
import secrets
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from cluster.config.schema import Config
from cluster.console import note
from cluster.embedded.environment import free_ports
from cluster.tools.doctor.smoke.checks import Checks
from cluster.tools.doctor.smoke.client import CheckFailed, Client
from cluster.tools.doctor.smoke.trial_cluster import TrialCluster
from cluster.tools.doctor.smoke.trial_config import trial_config
from worker.engines.finding import Finding

OnFinding = Callable[[Finding], None]


def run_smoke(
    config: Config, start_timeout_s: float, on_finding: OnFinding, logs: dict[str, str]
) -> None:
    """Puts each model's log in `logs`, also if it is interrupted."""
    for name, model in config.by_model().items():

        def report(finding: Finding, prefix: str = f"{name}: " if config.models else "") -> None:
            on_finding(dataclasses.replace(finding, topic=prefix + finding.topic))

        api_key = secrets.token_urlsafe()
        trial = trial_config(model, free_ports(1)[0], api_key)
        note(f"Starting one replica of each pool of {name}: {', '.join(trial.pools)}")
        with tempfile.TemporaryDirectory(prefix="baton-smoke-") as folder:
            cluster = TrialCluster(trial, Path(folder))
            with cluster.running():
                try:
                    asyncio.run(_check(cluster, trial, api_key, start_timeout_s, report))
                finally:
                    logs[name] = cluster.log


async def _check(
    cluster: TrialCluster, trial: Config, api_key: str, start_timeout_s: float, report: OnFinding
) -> None:
    began_s = time.monotonic()
    try:
        await cluster.wait_until_ready(start_timeout_s)
    except CheckFailed as error:
        report(Finding("fail", "start", str(error)))
        return
    report(
        Finding("pass", "start", f"every worker was ready in {time.monotonic() - began_s:.0f} s")
    )
    async with Client(f"http://127.0.0.1:{trial.router.port}", api_key) as client:
        async for finding in Checks(client, trial, cluster.split_always).run():
            report(finding)
