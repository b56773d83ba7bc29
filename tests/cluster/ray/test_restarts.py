"""A redeployment restarts only the deployments whose part of the configuration has changed."""

import openai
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

    def pids(key):
        client = cluster.client.with_options(api_key=key, timeout=30)
        status = client.get("/cluster", cast_to=object)
        found = {"router": {each["pid"] for each in status["routers"]}}
        for worker in status["workers"]:
            found.setdefault(worker["pool"], set()).add(worker["pid"])
        return found

    def pids_once_replaced(name, before):
        """The old replica may still be draining, and an old router refuses the new key."""

        def is_replaced():
            try:
                now.update(pids("key-of-web"))
            except (openai.AuthenticationError, openai.APIConnectionError):
                return False
            return not now[name] & before[name]

        now = {}
        wait_until(is_replaced, 120)
        return now

    with run_redeployable(tmp_path, config) as cluster:
        first = pids("key-of-ops")

        config["tenants"] = [ops, web]
        assert "This will restart the routers. Nothing else" in cluster.redeploy(config)
        second = pids_once_replaced("router", first)
        assert (second["prefill"], second["decode"]) == (first["prefill"], first["decode"])

        config["pools"] = {"prefill": {"step_tokens": 1024}, "decode": {}}
        assert "This will restart pool prefill. Nothing else" in cluster.redeploy(config)
        third = pids_once_replaced("prefill", second)
        assert (third["router"], third["decode"]) == (second["router"], first["decode"])

        client = cluster.client.with_options(api_key="key-of-web")
        reply = client.completions.create(model=str(word_model), prompt=[40, 41], max_tokens=4)
        assert reply.usage.prompt_tokens == 2
