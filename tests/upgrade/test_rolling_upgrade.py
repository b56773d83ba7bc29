"""Routers and workers of the released commit serve together with today's, over gRPC and NIXL."""

import asyncio
import itertools
import json
import os
import subprocess
import sys
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

import openai
import pytest

from tests.support.stack import MODEL
from tests.support.tiny_models import save_tiny_model
from tests.support.word_model import ids_of, save_word_tokenizer
from tests.support.workers import random_prompt, start_worker
from tests.upgrade import released
from tests.upgrade.released import router_for, spec_of, using

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
RELEASED_COMMIT = "155d161"
CHECKOUT = Path(__file__).parents[2]
PROMPT_TOKENS, REPLY_TOKENS = 150, 24
# The release of the router, of the prefill worker and of the decode worker.
MIXES = [mix for mix in itertools.product(["released", "new"], repeat=3) if len(set(mix)) == 2]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_word_tokenizer(save_tiny_model(tmp_path_factory.mktemp("llama"), "llama"))


@pytest.fixture(scope="module")
def run_released(tmp_path_factory, model):
    tree = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", RELEASED_COMMIT], cwd=CHECKOUT, capture_output=True)
    assert archive.returncode == 0, f"this test needs the git history: {archive.stderr.decode()}"
    subprocess.run(["tar", "-x"], cwd=tree, input=archive.stdout, check=True)

    @contextmanager
    def run(*arguments):
        with subprocess.Popen(
            [sys.executable, "-P", released.__file__, model, *arguments],
            env=os.environ | {"PYTHONPATH": str(tree)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as process:

            def wait_until_ready():
                line = process.stdout.readline()
                assert line, f"the released {arguments[0]} did not start"
                facts = json.loads(line)
                assert Path(facts["source"]).is_relative_to(tree)
                return facts

            try:
                yield wait_until_ready
            finally:
                process.kill()

    return run


@pytest.fixture(scope="module")
def released_workers(run_released):
    with run_released("prefill") as prefill, run_released("decode") as decode:
        yield {"prefill": prefill()["worker"], "decode": decode()["worker"]}


@pytest.fixture
def replies_of(model, run_released, released_workers):
    """Starts a cluster of the given releases, and has it serve each request split."""

    async def serve(mix, requests):
        async with AsyncExitStack() as stack:
            workers = []
            for role, release in zip(("prefill", "decode"), mix[1:], strict=True):
                if release == "released":
                    workers.append(released_workers[role])
                else:
                    worker = await start_worker(spec_of(model, role))
                    stack.push_async_callback(worker.close)
                    workers.append((worker.worker_id, worker.address))
            if mix[0] == "released":
                ready = stack.enter_context(run_released("router", *map("=".join, workers)))
                url = (await asyncio.to_thread(ready))["url"]
            else:
                with using(*workers):
                    url = (await stack.enter_async_context(router_for(model))).url
            client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
            await stack.enter_async_context(client)
            return [await split_reply(client, workers, request) for request in requests]

    return serve


async def split_reply(client, workers, request):
    reply = await client.completions.create(
        model=MODEL,
        max_tokens=REPLY_TOKENS,
        extra_body={"ignore_eos": True},
        extra_headers={"X-Baton-Trace": "1"},
        **request,
    )
    trace = reply.baton
    assert [trace["prefill_worker"], trace["decode_worker"]] == [name for name, _ in workers]
    # A failed transfer would give the same tokens, as the decode worker would compute the KV.
    assert (trace["transport"], trace["transferred_tokens"]) == ("nixl", PROMPT_TOKENS)
    assert reply.usage.completion_tokens == REPLY_TOKENS
    return ids_of(reply.choices[0].text)


@pytest.mark.parametrize("mix", MIXES, ids="{0[0]}_router-{0[1]}_prefill-{0[2]}_decode".format)
async def test_a_mixed_cluster_gives_the_tokens_of_a_new_one(replies_of, mix):
    # The released workers serve every mix, so each mix has prompts that they have not cached.
    requests = [
        {"prompt": random_prompt(PROMPT_TOKENS, (mix, "greedy")), "temperature": 0},
        {"prompt": random_prompt(PROMPT_TOKENS, (mix, "seeded")), "temperature": 1, "seed": 7},
    ]
    assert await replies_of(mix, requests) == await replies_of(["new"] * 3, requests)
