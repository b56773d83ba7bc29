"""Changes to a real cluster with two routers, under load. With -s, it prints what it measured."""

import json
import math
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import pytest
from safetensors.torch import load_file, save_file

from tests.support.cluster import BATON
from tests.support.reloading import call, repeating, run_reloading, stream
from tests.support.tiny_models import save_tiny_model
from tests.support.waiting import wait_until
from tests.support.word_model import ids_of, save_word_tokenizer
from tests.support.workers import random_prompt
from tests.worker.engines.builtin.test_adapters import PROMPT, peft_tokens, save_adapter

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

STEM = random_prompt(256)


def tenant(name, *keys, **settings):
    digests = [sha256(key.encode()).hexdigest() for key in keys]
    return {"name": name, "api_key_sha256": digests} | settings


def two_routers(word_model, *tenants):
    return {
        "model": str(word_model),
        "engine": "sim",
        "sim": {"step_ms": 50},
        "router": {"min_replicas": 2},
        "tenants": [tenant("ops", "ops", admin=True), *tenants],
    }


def test_no_change_fails_a_request_restarts_a_worker_or_loses_the_cache(tmp_path, word_model):
    base = save_word_tokenizer(save_tiny_model(tmp_path / "base", "qwen2"))
    adapter = save_adapter(tmp_path / "sql", base, r=4, target_modules=["q_proj", "v_proj"])
    broken = shutil.copytree(adapter, tmp_path / "broken") / "adapter_model.safetensors"
    save_file({name: each * math.nan for name, each in load_file(broken).items()}, broken)
    config = two_routers(word_model, tenant("web", "old"))
    tuned = {"model": str(base), "engine": "builtin", "pools": {"decode": {}}}
    config["models"] = models = {"chat": {}, "tuned": tuned}
    tenants, keys, hits, taken_s = config["tenants"], {"web": "old"}, [], {}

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

    with run_reloading(tmp_path, config, "ops") as live:
        routers, workers, router_ids = live.router_urls(), live.ids("workers"), live.ids("routers")
        assert (len(routers), len(workers)) == (2, 3)
        ray_pids = {each.pid for each in live.cluster.processes("raylet")}
        # The longest of these streams lasts through several changes.
        talks = [converse("chat", [*STEM, n], n) for n in (10, 20, 200)]
        with repeating(*talks, converse("tuned", [*STEM[:128], 9], 4)):
            tenants.append(tenant("batch", "batch"))
            taken_s["add a tenant"] = live.change(config, lambda: everywhere("/v1/models", "batch"))

            tenants[1] = tenant("web", "old", "new")
            taken_s["rotate a key"] = live.change(config, lambda: everywhere("/v1/models", "new"))
            keys["web"] = "new"

            tenants[1] = tenant("web", "new")
            taken_s["revoke a key"] = live.change(
                config, lambda: everywhere("/v1/models", "old", 401)
            )

            tuned["pools"]["decode"]["adapters"] = {"sql": "./sql"}
            taken_s["add an adapter"] = live.change(
                config, lambda: everywhere("/v1/models/sql", "new")
            )
            adapted = stream(live.url, "new", "sql", PROMPT, 30)[0]
            assert ids_of(adapted) == peft_tokens(base, adapter)

            models["chat"]["slo"] = {"ttft_ms": 60_000}
            gauge = 'first_token_objective_seconds{model="chat"} 60'
            taken_s["change an SLO"] = live.change(
                config, lambda: everywhere("/metrics", "ops", text=gauge)
            )

            print("".join(f"\n{change}: {each:.1f} s" for change, each in taken_s.items()))
            slowest_s = max(taken_s.values())
            # Each change came while Serve was still building the one before it.
            assert "This will restart" not in live.cluster.output

            # Only a worker can find this fault, and the new tenant beside it is not let in either.
            pools = {"decode": {"adapters": {"sql": "./broken"}}}
            live.save(
                config
                | {"models": models | {"tuned": tuned | {"pools": pools}}}
                | {"tenants": [*tenants, tenant("late", "late")]}
            )
            wait_until(lambda: "stays in force" in live.cluster.output, 120)
            wait_until(lambda: everywhere("/v1/cluster", "ops", text="holds NaN"))
            assert everywhere("/v1/models", "late", 401)
            assert stream(live.url, "new", "sql", PROMPT, 30)[0] == adapted
            assert (live.ids("workers"), live.ids("routers")) == (workers, router_ids)

            def third_answers(status):
                answers = [call(f"{live.url}/v2/models/third/ready", "new") for _ in range(4)]
                return all(code == status for code, _ in answers)

            models["third"] = {"pools": {"decode": {}}}
            taken_s["add a model"] = live.change(config, lambda: third_answers(200))
            stream(live.url, "new", "third", STEM, 4)
            # These routers started after the key was revoked.
            assert call(f"{live.url}/v1/models", "old")[0] == 401

            del models["third"]
            taken_s["remove a model"] = live.change(config, lambda: third_answers(404))
        assert (live.ids("workers"), live.status()["config_problems"]) == (workers, [])
        assert {each.pid for each in live.cluster.processes("raylet")} == ray_pids
    hit_rate = sum(hits) / len(hits)
    print(f"\n{len(hits)} requests, hit rate {hit_rate:.3f}")
    print(
        *(f"{each}: {taken_s[each]:.1f} s" for each in ("add a model", "remove a model")), sep="\n"
    )
    assert hit_rate > 0.95
    assert slowest_s < 5


@pytest.fixture(scope="module")
def live(tmp_path_factory, word_model):
    limited = [tenant(name, name, tokens_per_minute=12_000) for name in ("even", "uneven", "one")]
    config = two_routers(word_model, *limited)
    with run_reloading(tmp_path_factory.mktemp("live"), config, "ops") as live:
        live.config = config
        yield live


class TestOneCluster:
    def test_a_rate_limit_is_the_clusters_however_the_load_is_spread(self, live):
        first, second = live.router_urls()
        spreads = {
            "even": [first, second] * 2,
            "uneven": [first] * 3 + [second],
            "one": [first] * 4,
        }
        body, seconds = {"prompt": STEM[:199], "max_tokens": 1}, 30

        def send(name, url):
            tokens, began_s = 0, time.monotonic()
            while time.monotonic() < began_s + seconds:
                status, text = call(f"{url}/v1/completions", name, body)
                assert status in (200, 429), text
                tokens += json.loads(text)["usage"]["total_tokens"] if status == 200 else 0
                time.sleep(0.1)
            return tokens

        with ThreadPoolExecutor(12) as threads:
            sent = {
                n: [threads.submit(send, n, url) for url in urls] for n, urls in spreads.items()
            }
        allowed = 12_000 * (1 + seconds / 60)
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
    def test_a_broken_file_is_refused_and_the_status_says_so(self, live, text, cause):
        live.save(text if isinstance(text, str) else live.config | text)
        wait_until(lambda: cause in str(live.status()["config_problems"]))
        assert call(f"{live.url}/v1/models", "no key")[0] == 401
        live.change(live.config, lambda: not live.status()["config_problems"])

    def test_baton_drain_moves_the_streams_and_replaces_the_worker(self, live):
        def busy():
            return [each["id"] for each in live.status()["workers"] if each["active_requests"]]

        def drain(key):
            command = [*BATON, "drain", victim, "--url", live.url]
            env = os.environ | {"OPENAI_API_KEY": key}
            return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)

        before = live.ids("workers")
        with ThreadPoolExecutor(1) as threads:
            running = threads.submit(stream, live.url, "ops", None, STEM[:8], 600)
            wait_until(lambda: len(busy()) == 1 and time.sleep(1) is None and len(busy()) == 1)
            [victim] = busy()
            assert "needs an admin's key" in drain("even").stderr
            drained = drain("ops")
        assert drained.returncode == 0, drained.stderr
        after = live.ids("workers")
        assert (before - after, len(after)) == ({victim}, 2)
        assert running.result()[0] == stream(live.url, "ops", None, STEM[:8], 600)[0]
        activity = json.loads(call(f"{live.url}/v1/cluster/activity?seconds=300", "ops")[1])
        assert sum(each["migrations"] or 0 for each in activity["points"]) == 1
