"""Whole clusters on vLLM itself, with SmolLM2's real weights. These tests need a GPU."""

import asyncio
import ipaddress
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import aiohttp
import psutil
import pytest

from tests.support.cluster import BATON, run_cluster
from tests.support.smollm import smollm_folder
from tests.support.waiting import wait_until
from tests.worker.engines.vllm.real import NEEDS_VLLM

pytestmark = NEEDS_VLLM
MODEL = "smollm"
STORY = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]


def pool(role, engine, **keys):
    shared = {"gpus_per_worker": 0.2, "kv_cache_tokens": 65_536, "max_sequences": 32}
    eager = {"cuda_graphs": False} if engine == "vllm" else {}
    return {"role": role, "engine": engine} | shared | eager | keys


def serve(folder, pools, **keys):
    model = str(smollm_folder(weights=True))
    return run_cluster(folder, {"model": model, "served_name": MODEL, "pools": pools} | keys)


def chat(cluster, messages, max_tokens, on_chunk=lambda number: None):
    """The reply's text, its usage and its trace."""
    chunks = []
    for chunk in cluster.client.chat.completions.create(
        model=MODEL,
        messages=messages,
        max_tokens=max_tokens,
        temperature=0,
        logprobs=True,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    ):
        chunks.append(chunk)
        on_chunk(len(chunks))
    choices = [chunk.choices[0] for chunk in chunks if chunk.choices]
    text = "".join(each.delta.content or "" for each in choices)
    trace = [chunk.baton for chunk in chunks if hasattr(chunk, "baton")][-1]
    return text, chunks[-1].usage, trace


def kill_when_streaming(cluster):
    """Returns the killed processes, which are known once a reply has had its 20th chunk."""
    killed = []

    def on_chunk(number):
        if number == 20:
            (busy,) = [each for each in cluster.workers("decode") if each["active_requests"]]
            worker = psutil.Process(busy["pid"])
            killed.extend([worker, *worker.children(recursive=True)])
            worker.kill()

    return killed, on_chunk


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


class TestSplitCluster:
    @pytest.fixture(scope="class")
    def cluster(self, tmp_path_factory):
        pools = {
            "prefill": pool("prefill", "vllm", min_replicas=2),
            "decode": pool("decode", "vllm"),
        }
        with serve(tmp_path_factory.mktemp("split"), pools, router={"split": "always"}) as cluster:
            yield cluster

    def test_it_passes_baton_verify_with_hand_offs(self, cluster):
        options = ["--url", cluster.url, "--tolerance", "bf16", "--min-hand-offs", "8"]
        reference = ["--reference", str(smollm_folder(weights=True))]
        run = subprocess.run(
            [*BATON, "verify", *options, *reference], capture_output=True, text=True
        )
        assert run.returncode == 0, run.stdout + run.stderr

    def test_a_second_turn_goes_to_the_worker_that_has_its_first(self, cluster):
        for seed in range(8):
            numbers = " ".join(map(str, random.Random(seed).choices(range(1000), k=400)))
            messages = [{"role": "user", "content": f"Remember these: {numbers}"}]
            text, usage, first = chat(cluster, messages, 8)
            cluster.wait_until_idle()
            messages += [{"role": "assistant", "content": text}, *STORY]
            _, later_usage, second = chat(cluster, messages, 8)
            assert second["prefill_worker"] == first["prefill_worker"]
            assert later_usage.prompt_tokens_details.cached_tokens > usage.prompt_tokens - 32

    async def test_200_cancellations_at_random_stages_leave_no_block_held(self, cluster):
        rng = random.Random(0)

        async def cancel_one(session):
            prompt = rng.choices(range(100, 40_000), k=rng.randrange(10, 3000))
            body = {"prompt": prompt, "max_tokens": 2000, "ignore_eos": True, "stream": True}
            with suppress(TimeoutError):
                async with asyncio.timeout(0.002 * 250 ** rng.random()):
                    async with session.post("/v1/completions", json=body) as response:
                        await response.read()

        async with aiohttp.ClientSession(cluster.url) as session:
            for _ in range(25):
                await asyncio.gather(*(cancel_one(session) for _ in range(8)))
        # Well within the lease of 60 s.
        await asyncio.wait_for(asyncio.to_thread(cluster.wait_until_idle), 10)
        assert len(cluster.workers()) == 3

    def test_vllm_listens_on_loopback_alone(self, cluster):
        cores = cluster.processes("EngineCor")
        assert cores
        for core in cores:
            listening = [c.laddr for c in core.net_connections() if c.status == psutil.CONN_LISTEN]
            # The connector takes handshakes on one.
            assert listening
            assert all(ipaddress.ip_address(each.ip).is_loopback for each in listening), listening

    def test_killing_the_decode_worker_loses_no_token_and_frees_its_gpu(self, cluster):
        expected, _, _ = chat(cluster, STORY, 200)
        killed, on_chunk = kill_when_streaming(cluster)
        text, usage, trace = chat(cluster, STORY, 200, on_chunk)
        assert (usage.completion_tokens, trace["migrations"]) == (200, 1)
        # In bfloat16 the texts may part at a near-tie, but not where the worker died.
        assert text[:200] == expected[:200]
        assert any(each.pid != killed[0].pid for each in killed)
        wait_until(lambda: all(map(is_gone, killed)), 10)


def test_a_builtin_pool_and_a_vllm_pool_serve_side_by_side(tmp_path):
    pools = {name: pool("decode", name) for name in ("builtin", "vllm")}
    # Alike, so that neither is so much faster that it takes every request.
    pools = {name: keys | {"max_sequences": 4} for name, keys in pools.items()}
    with serve(tmp_path, pools) as cluster, ThreadPoolExecutor(48) as threads:
        questions = [[{"role": "user", "content": f"Count from {n}."}] for n in range(48)]
        replies = list(threads.map(lambda each: chat(cluster, each, 100), questions))
        served_by = [trace["decode_worker"].partition("-")[0] for _, _, trace in replies]
        assert set(served_by) == set(pools)
        cluster.wait_until_idle()
        before = {each["id"] for each in cluster.workers()}
        _, on_chunk = kill_when_streaming(cluster)
        _, usage, trace = chat(cluster, STORY, 1000, on_chunk)
        assert (usage.completion_tokens, trace["migrations"]) == (1000, 1)
        assert trace["decode_worker"] in before
