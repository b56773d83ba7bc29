"""Changes to one real cluster with two routers, under load. With -s, it prints what it measured."""

import copy
import json
import math
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from tests.support.cluster import BATON
from tests.support.reloading import call, repeating, run_reloading, stream, tenant
from tests.support.tiny_models import save_tiny_model
from tests.support.waiting import wait_until
from tests.support.word_model import ids_of, save_word_tokenizer
from tests.support.workers import random_prompt
from tests.worker.engines.builtin.test_adapters import PROMPT, peft_tokens, save_adapter

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

STEM = random_prompt(256)
TOKENS_PER_MINUTE = 6000
# For each tenant with that limit, the router that each of its clients calls.
SPREADS = {"even": (0, 1, 0, 1), "uneven": (0, 0, 0, 1), "one": (0, 0, 0, 0)}


@pytest.fixture(scope="module")
def live(tmp_path_factory, word_model):
    folder = tmp_path_factory.mktemp("live")
    base = save_word_tokenizer(save_tiny_model(folder / "base", "qwen2"))
    limited = [tenant(name, name, tokens_per_minute=TOKENS_PER_MINUTE) for name in SPREADS]
    config = {
        "model": str(word_model),
        "engine": "sim",
        "sim": {"step_ms": 50},
        "router": {"min_replicas": 2},
        "tenants": [tenant("ops", "ops", admin=True), tenant("web", "old"), *limited],
        "models": {
            "chat": {},
            "tuned": {"model": str(base), "engine": "builtin", "pools": {"decode": {}}},
        },
    }
    with run_reloading(folder, config, "ops") as live:
        yield live


def test_a_rate_limit_is_the_clusters_however_the_load_is_spread(live):
    routers, seconds = live.router_urls(), 30
    body = {"model": "chat", "prompt": STEM[:199], "max_tokens": 1}

    def send(name, url):
        tokens, began_s = 0, time.monotonic()
        while time.monotonic() < began_s + seconds:
            status, text = call(f"{url}/v1/completions", name, body)
            assert status in (200, 429), text
            tokens += json.loads(text)["usage"]["total_tokens"] if status == 200 else 0
            time.sleep(0.5)
        return tokens

    with ThreadPoolExecutor(12) as threads:
        sent = {
            name: [threads.submit(send, name, routers[n]) for n in spread]
            for name, spread in SPREADS.items()
        }
    allowed = TOKENS_PER_MINUTE * (1 + seconds / 60)
    used = {name: sum(each.result() for each in sent[name]) / allowed for name in sent}
    print("\nshare of the limit that was used:", used)
    assert used == pytest.approx(dict.fromkeys(used, 1), rel=0.2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ttft_ms: 5", "it belongs at slo.ttft_ms"),
        ("", "is empty"),
        ({"tenants": []}, "--reload does that only with --yes"),
    ],
)
def test_a_broken_file_is_refused_and_the_status_says_so(live, text, cause):
    live.save(text if isinstance(text, str) else live.config | text)
    wait_until(lambda: cause in str(live.status()["config_problems"]))
    assert call(f"{live.url}/v1/models", "no key")[0] == 401
    live.change(live.config, lambda: not live.status()["config_problems"])


def test_changes_fail_no_request_restart_no_worker_and_keep_the_cache(live):
    base = live.folder / "base"
    adapter = save_adapter(live.folder / "sql", base, r=4, target_modules=["q_proj", "v_proj"])
    broken = shutil.copytree(adapter, live.folder / "broken") / "adapter_model.safetensors"
    save_file({name: each * math.nan for name, each in load_file(broken).items()}, broken)
    config, keys, hits, taken_s = live.config, {"web": "old"}, [], {}
    tenants, models = config["tenants"], config["models"]

    def converse(model, prompt, max_tokens):
        expected = stream(live.url, "old", model, prompt, max_tokens)[0]

        def again():
            text, usage = stream(live.url, keys["web"], model, prompt, max_tokens)
            assert text == expected
            hits.append(usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"])

        return again

    def everywhere(path, key, status=200, text=""):
        answers = [call(url + path, key) for url in routers]
        return all(code == status and text in body for code, body in answers)

    def apply(change, *expected):
        taken_s[change] = live.change(config, lambda: everywhere(*expected))
        print(f"\n{change}: {taken_s[change]:.1f} s", end="")

    def replace_routers(line, third_status):
        seconds = live.change(config, lambda: "has been applied" in live.output_after(line))
        print(f"\n{line}: {seconds:.1f} s", end="")
        # The old ones finish their streams first.
        wait_until(lambda: len(live.ids("routers")) == 2)
        routers[:] = live.router_urls()
        assert (len(routers), everywhere("/v1/models/third", "new", third_status)) == (2, True)

    routers, workers, router_ids = live.router_urls(), live.ids("workers"), live.ids("routers")
    assert (len(routers), len(workers)) == (2, 3)
    # The longest of these streams lasts through several changes.
    talks = [converse("chat", [*STEM, n], n) for n in (10, 20, 200)]
    with repeating(*talks, converse("tuned", [*STEM[:128], 9], 4)):
        tenants.append(tenant("batch", "batch"))
        apply("add a tenant", "/v1/models", "batch")

        tenants[1] = tenant("web", "old", "new")
        apply("rotate a key", "/v1/models", "new")
        keys["web"] = "new"

        tenants[1] = tenant("web", "new")
        apply("revoke a key", "/v1/models", "old", 401)

        models["tuned"]["pools"]["decode"]["adapters"] = {"sql": "./sql"}
        apply("add an adapter", "/v1/models/sql", "new")

        models["chat"]["slo"] = {"ttft_ms": 60_000}
        gauge = 'first_token_objective_seconds{model="chat"} 60'
        apply("change an SLO", "/metrics", "ops", 200, gauge)
        # Most of those came while Serve was still building the one before.
        assert "This will restart" not in live.cluster.output

        # Only a worker can find this fault, and the new tenant beside it is not let in either.
        faulty = copy.deepcopy(config)
        faulty["models"]["tuned"]["pools"]["decode"]["adapters"]["sql"] = "./broken"
        faulty["tenants"].append(tenant("late", "late"))
        live.change(faulty, lambda: "not applied: tuned-decode" in live.cluster.output)
        wait_until(lambda: everywhere("/v1/cluster", "ops", text="holds NaN"))
        assert everywhere("/v1/models", "late", 401)
        assert ids_of(stream(live.url, "new", "sql", PROMPT, 30)[0]) == peft_tokens(base, adapter)
        assert (live.ids("workers"), live.ids("routers")) == (workers, router_ids)

        models["third"] = {"pools": {"decode": {}}}
        replace_routers("models.third: added", 200)
        stream(live.url, "new", "third", STEM, 4)
        # These routers started after the key was revoked.
        assert everywhere("/v1/models", "old", 401)

        del models["third"]
        replace_routers("models.third: removed", 404)
    assert (live.ids("workers"), live.status()["config_problems"]) == (workers, [])
    hit_rate = sum(hits) / len(hits)
    print(f"\n{len(hits)} requests, none failed, hit rate {hit_rate:.3f}")
    assert hit_rate > 0.95
    assert max(taken_s.values()) < 5


def test_baton_drain_moves_the_streams_and_replaces_the_worker(live):
    def busy():
        return [each["id"] for each in live.status()["workers"] if each["active_requests"]]

    def drain(worker, key):
        command = [*BATON, "drain", worker, "--url", live.url]
        env = os.environ | {"OPENAI_API_KEY": key}
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)

    def migrations():
        activity = json.loads(call(f"{live.url}/v1/cluster/activity?seconds=600", "ops")[1])
        return sum(each["migrations"] or 0 for each in activity["points"])

    before, request = live.ids("workers"), (live.url, "ops", "chat", STEM[:8], 600)
    assert "needs an admin's key" in drain(min(before), "even").stderr
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(stream, *request)
        # By then the stream has left its prefill worker.
        wait_until(lambda: len(busy()) == 1 and time.sleep(1) is None and len(busy()) == 1)
        [victim] = busy()
        drained = drain(victim, "ops")
    assert drained.returncode == 0, drained.stderr
    after = live.ids("workers")
    assert (before - after, len(after)) == ({victim}, len(before))
    # The history takes in a request up to two seconds after it has ended.
    wait_until(lambda: migrations() == 1)
    assert running.result()[0] == stream(*request)[0]
