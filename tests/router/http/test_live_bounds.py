"""Floods that are within every limit of one request, on a live cluster with default settings.

The model has SmolLM2's tokeniser and tiny random weights. With real weights, a step for hundreds of
choices takes a CPU seconds, and that would hide a pause of the router's.
"""

import asyncio
import io
import json
import random
import shutil
import string
import threading
import time
from collections import Counter
from contextlib import asynccontextmanager, suppress

import aiohttp
import psutil
import pytest

from protocol.model import load_tokenizer
from tests.support.cluster import run_cluster
from tests.support.smollm import smollm_folder
from tests.support.waiting import eventually
from tests.support.word_model import save_weightless_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

MAX_ROUTER_MIB = 1536
MAX_PAUSE_S = 1
CONTEXT_TOKENS = 32768
SPACES = " " * (15 << 20)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bounds")
    model = save_weightless_model(
        folder / "model", vocab_size=49152, max_position_embeddings=CONTEXT_TOKENS
    )
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm_folder() / name, model)
    with run_cluster(folder, {"model": str(model), "weights": "random"}) as cluster:
        yield cluster


class Bystander:
    """Another client's stream, and the cluster's memory. Each has a thread of its own."""

    def __init__(self, cluster):
        state = cluster.get("/v1/cluster")
        self._processes = {"router": psutil.Process(state["routers"][0]["pid"])} | {
            each["role"]: psutil.Process(each["pid"]) for each in state["workers"]
        }
        self._client = cluster.client
        self.peak_mib = Counter()
        self.chunks = 0
        self.longest_pause_s = 0
        self.stopping = threading.Event()

    def read_stream(self):
        # One word again and again, so that every token is a chunk.
        word = load_tokenizer(smollm_folder()).token_to_id("day")
        options = {"max_tokens": CONTEXT_TOKENS - 8, "logit_bias": {word: 100}, "stream": True}
        model, last_s = self._client.models.list().data[0].id, None
        with self._client.completions.create(model=model, prompt="a", **options) as stream:
            for _ in stream:
                now_s = time.monotonic()
                self.longest_pause_s = max(self.longest_pause_s, now_s - (last_s or now_s))
                self.chunks, last_s = self.chunks + 1, now_s
                if self.stopping.is_set():
                    return
        raise AssertionError("the stream ended before the flood did")

    def watch_memory(self):
        while not self.stopping.wait(0.02):
            for name, process in self._processes.items():
                self.peak_mib[name] = max(self.peak_mib[name], process.memory_info().rss >> 20)


@asynccontextmanager
async def flooding(cluster):
    """Gives a function that posts. At the end, checks that the flood harmed nobody else."""
    bystander = Bystander(cluster)
    watching = asyncio.gather(
        *map(asyncio.to_thread, (bystander.read_stream, bystander.watch_memory))
    )
    async with aiohttp.ClientSession(cluster.url, connector=aiohttp.TCPConnector(limit=0)) as http:

        async def post(path, body):
            async with http.post(path, data=io.BytesIO(json.dumps(body).encode())) as response:
                return response.status, await response.json()

        try:
            await eventually(lambda: bystander.chunks > 10 or watching.done())
            yield post
        finally:
            bystander.stopping.set()
            await watching
            print(f"peak MiB {dict(bystander.peak_mib)}, pause {bystander.longest_pause_s:.2f} s")
    assert bystander.peak_mib["router"] < MAX_ROUTER_MIB
    assert bystander.longest_pause_s < MAX_PAUSE_S
    await asyncio.to_thread(cluster.wait_until_idle)


async def start_upload(cluster, path, data, stated_bytes):
    reader, writer = await asyncio.open_connection("127.0.0.1", cluster.port)
    writer.write(
        f"POST {path} HTTP/1.1\r\nhost: a\r\ncontent-length: {stated_bytes}\r\n\r\n".encode()
    )
    # A client that is refused may find its connection closed before it has sent everything.
    with suppress(ConnectionError):
        for start in range(0, len(data), 1 << 18):
            writer.write(data[start : start + (1 << 18)])
            await writer.drain()
    return reader, writer


async def test_uploads_that_stall_are_bounded_and_keep_no_small_request_out(cluster):
    data = json.dumps({"prompt": SPACES}).encode()
    async with flooding(cluster) as post:
        most = memoryview(data)[:-2]
        uploads = await asyncio.gather(
            *(start_upload(cluster, "/v1/completions", most, len(data)) for _ in range(150))
        )
        answers = [asyncio.create_task(reader.readline()) for reader, _ in uploads]
        await eventually(lambda: sum(each.done() for each in answers) >= 150 - 12)
        assert {each.result().split()[1] for each in answers if each.done()} == {b"429"}
        assert (await post("/v1/completions", {"prompt": "a", "max_tokens": 2}))[0] == 200
        assert (await post("/tokenize", {"prompt": "good day. " * 30_000}))[0] == 200
        for _, writer in uploads:
            writer.close()


async def test_megabytes_of_spaces_are_refused_and_hold_up_no_other_prompt(cluster):
    chat = {"messages": [{"role": "user", "content": SPACES}], "truncate_prompt_tokens": 100}
    floods = {"/tokenize": {"prompt": SPACES}, "/v1/chat/completions": chat}
    async with flooding(cluster) as post:
        *refusals, ordinary = await asyncio.gather(
            *map(post, floods, floods.values()),
            post("/tokenize", {"prompt": "good day. " * 30_000}),
        )
        assert ordinary[0] == 200
        for status, answer in refusals:
            assert (status, "bytes of text" in answer["error"]["message"]) == (400, True)
        # The most spaces that are still tokenised.
        longest = asyncio.create_task(post("/tokenize", {"prompt": SPACES[: 4 << 20]}))
        await asyncio.sleep(0.5)
        assert (await post("/tokenize", {"prompt": "good day. " * 30_000}))[0] == 200
        assert not longest.done()
        assert (await longest)[0] == 200


async def test_a_large_grammar_for_hundreds_of_choices_is_served_or_refused_whole(cluster):
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=19)) for _ in range(20_000)]
    body = {"prompt": list("abcd"), "n": 128, "guided_choice": words, "max_tokens": 2}
    async with flooding(cluster) as post:
        answers = await asyncio.gather(*(post("/v1/completions", body) for _ in range(24)))
        outcomes = Counter(
            len(answer["choices"]) if status == 200 else answer["error"]["message"][:90]
            for status, answer in answers
        )
        print(outcomes)
    assert {status for status, _ in answers} == {200, 429}
    assert all(len(answer["choices"]) == 512 for status, answer in answers if status == 200)
