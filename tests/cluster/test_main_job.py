"""`baton serve`: the default model on split workers, from a cluttered folder."""

import json
import shlex
import socket
import subprocess
from urllib.parse import urlsplit

import psutil
import pytest
from huggingface_hub.constants import ENDPOINT
from transformers import AutoTokenizer

from tests.support.cluster import plant_shadowing_modules, run_cluster
from tests.support.smollm import SMOLLM, smollm_folder
from tests.support.tiny_models import reference_tokens
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(900)
QUESTIONS = ["What is the capital of France?", "Write a haiku about rivers.", "Say 你好 back."]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = plant_shadowing_modules(tmp_path_factory.mktemp("cluttered"))
    with run_cluster(folder, {"dtype": "float32", "router": {"split": "always"}}) as cluster:
        yield cluster


@pytest.mark.parametrize("question", QUESTIONS)
def test_a_streamed_reply_crosses_nixl_and_equals_transformers(cluster, question):
    messages = [{"role": "user", "content": question}]
    *chunks, last = cluster.client.chat.completions.create(
        model=SMOLLM,
        messages=messages,
        max_tokens=24,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    )
    folder = smollm_folder(weights=True)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
    expected = reference_tokens(folder, prompt["input_ids"], 24)
    if ends := tokenizer.eos_token_id in expected:
        expected = expected[: expected.index(tokenizer.eos_token_id) + 1]
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == tokenizer.decode(expected, skip_special_tokens=True)
    assert last.usage.completion_tokens == len(expected)
    assert chunks[-1].choices[0].finish_reason == ("stop" if ends else "length")
    trace, (prefill,), (decode,) = chunks[-1].baton, *map(cluster.workers, ("prefill", "decode"))
    assert (trace["prefill_worker"], trace["decode_worker"]) == (prefill["id"], decode["id"])
    assert (trace["transport"], prefill["pid"] != decode["pid"]) == ("nixl", True)
    assert trace["transferred_tokens"] == len(prompt["input_ids"])
    cluster.wait_until_idle()
    assert cluster.workers("decode")[0]["computed_prompt_tokens"] == 0
    wait_until(lambda: "first KV transfer over nixl" in cluster.output)


def test_the_printed_curl_line_works(cluster):
    (line,) = [each for each in cluster.output.splitlines() if each.startswith("  curl")]
    reply = json.loads(subprocess.check_output([*shlex.split(line), "--silent"]))
    assert reply["choices"][0]["message"]["content"]


def test_every_socket_is_on_loopback(cluster):
    """But for connections to the model hub, which older clients of it keep open."""
    hub = {each[4][:2] for each in socket.getaddrinfo(urlsplit(ENDPOINT).hostname, 443)}
    connections = [(p.name(), c) for p in cluster.processes() for c in p.net_connections()]
    sockets = [(name, c.laddr.ip) for name, c in connections if tuple(c.raddr) not in hub]
    assert "haproxy" in dict(sockets)
    assert [each for each in sockets if each[1].removeprefix("::ffff:") != "127.0.0.1"] == []


def test_ray_asks_for_a_token(cluster):
    (raylet,) = cluster.processes("raylet")
    assert raylet.environ()["RAY_AUTH_MODE"] == "token"


def test_sigterm_leaves_no_process(cluster):
    processes = cluster.processes()
    assert cluster.stop() == 0
    assert not [each for each in processes if psutil.pid_exists(each.pid)]
    assert "Traceback" not in cluster.output
