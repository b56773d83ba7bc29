"""Stacks to be watched: two routers in front of the same workers, and what they count."""

import shutil
import time
from contextlib import asynccontextmanager

import pytest
from prometheus_client.parser import text_string_to_metric_families

from protocol.telemetry import TelemetrySettings
from router.observability.metrics.history import SLOT_S
from tests.support.api_stack import ApiStack, bearer
from tests.support.waiting import eventually
from tests.support.workers import random_prompt

TENANTS = {"admin": {"admin": True}, "user": {}}


def require_program(name, package):
    if shutil.which(name) is None:
        pytest.fail(f"this test needs {name}: install Debian's package {package}", pytrace=False)


class ObservedStack(ApiStack):
    def __init__(self, folder, *, specs=None, telemetry=None, **settings):
        super().__init__(folder, **settings)
        self._specs = specs or self._specs
        self._sections["telemetry"] = TelemetrySettings(**telemetry or {})

    async def ask(self, prompt=40, max_tokens=4, headers=None):
        """`prompt` is its tokens, or how many. Returns the status and the JSON."""
        prompt = random_prompt(prompt) if isinstance(prompt, int) else prompt
        body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
        return await self.post("/v1/completions", body, bearer("user") | (headers or {}))

    async def get(self, path):
        async with self.http.get(path, headers=bearer("admin")) as response:
            assert response.status == 200, await response.text()
            return await response.json()

    async def metrics(self):
        """By name, less `baton_`, and the labels' values in the order of their names."""
        async with self.http.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return {
            (s.name.removeprefix("baton_"), *(s.labels[key] for key in sorted(s.labels))): s.value
            for family in families
            for s in family.samples
        }

    async def kill(self, id_or_role):
        """Closes a worker with no warning, and waits until the router has noticed."""
        self.workers.remove(worker := self.worker(id_or_role))
        await worker.close()
        await eventually(lambda: worker.worker_id not in self.router.model.dispatcher.workers)

    def close_slot(self):
        """Saves waiting for the router's own timer."""
        self.router.history.close_slot(SLOT_S * round(time.time() / SLOT_S))


class _RouterAlone(ObservedStack):
    async def add_worker(self, spec):
        pass


@asynccontextmanager
async def two_routers(folder, **settings):
    async with ObservedStack(folder, **settings) as first:
        second = _RouterAlone(folder, **settings)
        second.control_plane = first.control_plane
        async with second:
            first.control_plane.listed[-1]["id"] = "router-1"
            second.router.model.connections.connect(each.address for each in first.workers)
            await eventually(
                lambda: len(second.router.model.dispatcher.workers) == len(first.workers)
            )
            yield first, second
