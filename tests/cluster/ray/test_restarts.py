"""A redeployment restarts only the deployments whose part of the configuration has changed."""

import pytest

from tests.support.live_scaling import run_redeployable
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_workers_outlive_a_new_tenant_and_a_change_to_another_pool(
    tmp_path, word_model, monkeypatch
):
    monkeypatch.setenv("OPS_KEY", "key-of-ops")
    monkeypatch.setenv("WEB_KEY", "key-of-web")
    ops = {"name": "ops", "api_key_env": "OPS_KEY", "admin": True}
    web = {"name": "web", "api_key_env": "WEB_KEY", "admin": True}
    config = {"model": str(word_model), "engine": "sim", "tenants": [ops]}

    def status(key):
        return cluster.client.with_options(api_key=key, timeout=30).get("/cluster", cast_to=object)

    def pids(key):
        found = {"router": {each["pid"] for each in status(key)["routers"]}}
        for worker in status(key)["workers"]:
            found.setdefault(worker["pool"], set()).add(worker["pid"])
        return found

    def pids_once_replaced(name, before):
        """The old replica may still be draining."""

        def is_replaced():
            now.update(pids("key-of-web"))
            return not now[name] & before[name]

        now = {}
        wait_until(is_replaced, 120)
        return now

    with run_redeployable(tmp_path, config) as cluster:
        first = pids("key-of-ops")

        config["tenants"] = [ops, web]
        assert "No router or worker will be restarted" in cluster.redeploy(config)
        assert pids("key-of-web") == first

        assert cluster.serve_again(config | {"tpot_ms": 5}, "--dry-run").returncode == 1
        assert cluster.serve_again(config | {"ttft_ms": 5}).returncode == 1
        wait_until(lambda: "slo.ttft_ms" in str(status("key-of-web")["config_problems"]))

        # Only the cluster can tell that it lacks this key: first a router, and then Serve's build.
        keyless = {"tenants": [{"name": "new", "api_key_env": "UNSET_KEY"}]}
        for change in (keyless, keyless | {"served_name": "other"}):
            refused = cluster.serve_again(config | change)
            assert (refused.returncode, "UNSET_KEY holds no key" in refused.stderr) == (1, True)
            wait_until(lambda: "UNSET_KEY" in str(status("key-of-web")["config_problems"]))
        assert "already has this configuration" in cluster.redeploy(config)
        wait_until(lambda: not status("key-of-web")["config_problems"])
        assert pids("key-of-web") == first

        config["pools"] = {"prefill": {"step_tokens": 1024}, "decode": {}}
        assert "This will restart pool prefill. Nothing else" in cluster.redeploy(config)
        second = pids_once_replaced("prefill", first)
        assert (second["router"], second["decode"]) == (first["router"], first["decode"])

        client = cluster.client.with_options(api_key="key-of-web")
        reply = client.completions.create(model=str(word_model), prompt=[40, 41], max_tokens=4)
        assert reply.usage.prompt_tokens == 2
