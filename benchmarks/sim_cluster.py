"""A live cluster of `sim` workers, and what its replies must be."""

import json
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import aiohttp

from protocol.worker_pb2 import Sampling
from tests.support.cluster import Cluster, run_cluster
from tests.support.simulated import undisturbed
from tests.support.word_model import ids_of, save_weightless_model
from worker.engines.sim.words import word_tokens


class SimCluster:
    def __init__(self, cluster: Cluster, model: Path) -> None:
        self.live = cluster
        self.url = cluster.url
        self._words = word_tokens(model)

    def expected(self, body: dict[str, Any]) -> list[int]:
        """Worked out here, with no cluster."""
        sampling = Sampling(**{key: body[key] for key in ("max_tokens", "temperature", "seed")})
        return undisturbed(body["prompt"], sampling, self._words, block_tokens=32)

    async def stream(
        self, session: aiohttp.ClientSession, body: dict[str, Any]
    ) -> AsyncIterator[tuple[list[int], dict[str, Any]]]:
        """Each event, with the tokens in it."""
        options = {"stream": True, "ignore_eos": True, "stream_options": {"include_usage": True}}
        async with session.post(
            f"{self.url}/v1/completions", json=body | options, headers={"X-Baton-Trace": "1"}
        ) as response:
            response.raise_for_status()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    event = json.loads(line[6:])
                    choices = event.get("choices") or []
                    yield ids_of("".join(choice["text"] for choice in choices)), event


@contextmanager
def sim_cluster(config: dict[str, Any], env: dict[str, str] | None = None) -> Iterator[SimCluster]:
    with tempfile.TemporaryDirectory() as name:
        model = save_weightless_model(Path(name) / "model", max_position_embeddings=131_072)
        config = {"model": str(model), "served_name": "sim", "engine": "sim"} | config
        with run_cluster(Path(name), config, env=env) as cluster:
            yield SimCluster(cluster, model)


def pools(prefill: int, decode: int, **settings: Any) -> dict[str, Any]:
    counts = {"prefill": prefill, "decode": decode}
    return {name: {"min_replicas": count, **settings} for name, count in counts.items()}
