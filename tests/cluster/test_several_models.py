"""Several models on a live cluster."""

import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from cluster.config.model_files import resolve_model
from tests.clients.test_granite import GRANITE, POOL
from tests.support.cluster import run_cluster
from tests.support.live_scaling import ids, pool, run_redeployable
from tests.support.smollm import SMOLLM
from tests.support.tiny_models import save_tiny_model
from tests.support.waiting import wait_until
from tests.support.word_model import save_weightless_model, save_word_tokenizer

pytestmark = [pytest.mark.cluster, pytest.mark.slow, pytest.mark.timeout(900)]

SIM = {"engine": "sim", "sim": {"step_ms": 50}, "transfer": {"transport": "grpc"}}
LONG_S = 240


def states(cluster):
    return {each["name"]: each["state"] for each in cluster.get("/v1/cluster")["models"]}


@contextmanager
def conversations(cluster, model, count, max_tokens=8):
    """Yields, for each conversation, when each of its turns began and which model answered it.

    On leaving, every turn must have been answered in full.
    """
    done, turns = threading.Event(), [[] for _ in range(count)]

    def converse(number):
        opening = {"role": "user", "content": f"w{100 + number}"}
        while not done.is_set():
            began_s = time.monotonic()
            later = [{"role": "assistant", "content": "air"}, opening] * (len(turns[number]) % 8)
            chunks = list(
                cluster.client.chat.completions.create(
                    model=model,
                    messages=[opening, *later],
                    max_tokens=max_tokens,
                    stream=True,
                    extra_body={"ignore_eos": True},
                )
            )
            assert chunks[-1].choices[0].finish_reason == "length"
            turns[number].append((began_s, chunks[-1].model))

    with ThreadPoolExecutor(count) as threads:
        running = [threads.submit(converse, number) for number in range(count)]
        try:
            yield turns
        finally:
            done.set()
            for each in running:
                each.result()


def test_models_wake_and_take_turns_on_a_budget_beside_one_that_cannot_load(word_model, tmp_path):
    broken = save_word_tokenizer(save_tiny_model(tmp_path / "broken", "llama"))
    (broken / "model.safetensors").write_bytes(b"cut short")
    # Sim workers only reserve their share, so the GPU need not exist.
    listing = "0, GPU-0, Made up, 1000, 1000, 9.0"
    (smi := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'\n")
    smi.chmod(0o755)
    elastic = {"min_replicas": 0, "max_replicas": 2, "max_sequences": 4, "gpus_per_worker": 0.25}
    config = SIM | {
        "model": str(word_model),
        "router": {"max_wait_s": 200},
        "pools": {"decode": elastic},
        "models": {
            "chat": {},
            "code": {},
            "broken": {
                "model": str(broken),
                "engine": "builtin",
                "pools": {"decode": {"gpus_per_worker": 0}},
            },
        },
        "autoscaling": {"max_gpus": 0.75, "downscale_delay_s": 10},
    }

    def sizes():
        return [pool(cluster, f"{name}-decode")["ready_workers"] for name in ("chat", "code")]

    with run_cluster(tmp_path, config, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}) as cluster:
        assert cluster.get("/ready") == {"status": "ready", "workers": 0}
        assert "Warning: the model broken cannot serve" in cluster.output
        expected = {"chat": "asleep", "code": "asleep", "broken": "failed"}
        wait_until(lambda: states(cluster) == expected)
        problems = {each["name"]: each["problem"] for each in cluster.get("/v1/cluster")["models"]}
        assert "safetensors" in problems["broken"]
        with pytest.raises(openai.InternalServerError, match="no worker is ready"):
            cluster.client.completions.create(model="broken", prompt="air")
        with conversations(cluster, "chat", 1), conversations(cluster, "code", 1):
            with conversations(cluster, "chat", 7, max_tokens=40):
                wait_until(lambda: sizes() == [2, 1], LONG_S)
            with conversations(cluster, "code", 7, max_tokens=40):
                wait_until(lambda: sizes() == [1, 2], LONG_S)
        wait_until(lambda: states(cluster) == expected and not cluster.workers(), LONG_S)
        decisions = cluster.get("/v1/cluster")["decisions"]
    print(*decisions, sep="\n")
    workers = 0
    for each, following in pairwise(decisions):
        workers += each["to_replicas"] - each["from_replicas"]
        # The two halves of a move are decided together, and listed in either order.
        assert workers <= 3 or following["unix_time_s"] - each["unix_time_s"] < 0.5


def test_a_model_that_failed_to_wake_is_tried_again_once_it_is_back_at_zero(tmp_path):
    tokenizer = (model := save_weightless_model(tmp_path / "model")) / "tokenizer.json"
    config = SIM | {
        "model": str(model),
        "served_name": "rare",
        "pools": {"decode": {"min_replicas": 0, "max_replicas": 1}},
        "autoscaling": {"downscale_delay_s": 5},
    }
    with run_cluster(tmp_path, config) as cluster:
        ask = partial(cluster.client.completions.create, model="rare", prompt="air", max_tokens=2)
        hidden = tokenizer.rename(tmp_path / "hidden")
        with pytest.raises(openai.InternalServerError, match="no worker is ready"):
            ask()
        assert states(cluster) == {"rare": "failed"}
        wait_until(lambda: states(cluster) == {"rare": "asleep"}, LONG_S)
        hidden.rename(tokenizer)
        assert ask().usage.completion_tokens == 2


def test_a_canary_is_added_takes_over_and_replaces_the_model_under_load(word_model, tmp_path):
    alone = SIM | {
        "model": str(word_model),
        "served_name": "chat",
        "router": {"min_replicas": 2},
        "pools": {"decode": {}},
    }

    def sides_at(share):
        """Applies the share, and returns the side of each conversation once it is in force."""
        traffic = {"chat": {"chat": 1 - share, "next": share}}
        cluster.redeploy(alone | {"models": {"chat": {}, "next": {}}, "traffic": traffic})
        wait_until(lambda: cluster.get("/v1/cluster")["traffic"] == traffic)
        since_s = time.monotonic() + 5

        def answers():
            return [[side for at_s, side in each if at_s > since_s] for each in turns]

        wait_until(lambda: min(map(len, answers())) >= 4)
        assert all(len(set(each)) == 1 for each in answers())
        return [each[0] for each in answers()]

    with run_redeployable(tmp_path, alone) as cluster, conversations(cluster, "chat", 8) as turns:
        old = ids(cluster, "workers")
        assert sides_at(0) == ["chat"] * 8
        (new,) = ids(cluster, "workers") - old
        assert set(sides_at(0.5)) == {"chat", "next"}
        assert sides_at(1) == ["next"] * 8
        assert sides_at(0) == ["chat"] * 8
        assert ids(cluster, "workers") == {*old, new}
        cluster.redeploy(alone | {"models": {"next": {}}, "traffic": {"chat": {"next": 1}}})
        wait_until(lambda: states(cluster) == {"next": "ready"})
        assert ids(cluster, "workers") == {new}
    print(sum(map(len, turns)), "streams")


def transformers_reply(name, messages, tokens):
    folder = resolve_model(name, None).folder(weights=True)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    output = model.generate(**prompt, max_new_tokens=tokens, do_sample=False)
    reply = output[0, (length := prompt["input_ids"].shape[1]) :].tolist()
    return length, reply, tokenizer.decode(reply, skip_special_tokens=True)


@pytest.mark.model
def test_two_real_models_each_equal_transformers(tmp_path):
    """It needs 10 GiB of free memory."""
    messages = [
        {"role": "system", "content": "Answer in one sentence."},
        {"role": "user", "content": "Why is the sky blue?"},
    ]
    models = {"smol": {"model": SMOLLM}, "granite": {"model": GRANITE}}
    expected = [transformers_reply(each["model"], messages, 12) for each in models.values()]
    gc.collect()
    config = {"engine": "builtin", "pools": {"decode": POOL}, "models": models}

    def ask(name):
        reply = cluster.client.chat.completions.create(
            model=name,
            messages=messages,
            max_tokens=12,
            temperature=0,
            extra_body={"return_token_ids": True},
        )
        (choice,) = reply.choices
        return reply.usage.prompt_tokens, choice.token_ids, choice.message.content

    with run_cluster(tmp_path, config) as cluster, ThreadPoolExecutor() as threads:
        assert list(threads.map(ask, models)) == expected
        engines = {each["model"]: each["engine"] for each in cluster.workers()}
        assert engines == dict.fromkeys(models, "builtin")
    print(*expected, sep="\n")
