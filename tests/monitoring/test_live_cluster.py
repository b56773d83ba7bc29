"""Two real router replicas behind Serve's one port, as an operator's tools see them."""

import json
import os
import subprocess

import pytest

from tests.monitoring.prometheus import PANELS_THAT_NEED_MODELS, run_prometheus
from tests.support.cluster import BATON, run_cluster
from tests.support.collector import facts_of, run_collector
from tests.support.waiting import wait_until
from tests.support.workers import random_prompt

pytestmark = [pytest.mark.fleet, pytest.mark.timeout(900)]
KEY = "the-admins-key"
REQUESTS = 40


def test_prometheus_status_logs_and_traces_cover_both_routers(word_model, tmp_path):
    config = {
        "model": str(word_model),
        "served_name": "tiny",
        "engine": "sim",
        "router": {"min_replicas": 2, "split": "always"},
        "api": {"access_log": True},
        "tenants": [{"name": "ops", "api_key_env": "OPS_KEY", "admin": True}],
    }
    with run_collector() as collector:
        config["telemetry"] = {"log_format": "json", "otlp_endpoint": collector.url}
        with (
            run_cluster(tmp_path, config, env={"OPS_KEY": KEY}) as cluster,
            run_prometheus(tmp_path, cluster.url, KEY) as prometheus,
        ):
            request_ids = {ask(cluster, seed) for seed in range(REQUESTS)}

            served = "baton_first_token_seconds_count"
            wait_until(lambda: sum(prometheus.values(served)) == REQUESTS)
            assert len(prometheus.values(f"{served} > 0")) == 2
            assert [title for title, _ in prometheus.empty_panels()] == PANELS_THAT_NEED_MODELS
            assert prometheus.rule_errors() == []

            status = json.loads(
                subprocess.check_output(
                    [*BATON, "status", "--url", cluster.url, "--json"],
                    env=os.environ | {"OPENAI_API_KEY": KEY},
                )
            )
            scraped = set(prometheus.get("label/router/values"))
            assert {each["id"] for each in status["routers"]} == scraped
            assert status["activity"]["silent_routers"] == []
            assert status["activity"]["last_minute"]["split_rate"] == 1

            def traced_ids():
                return {facts_of(each).get("baton.request_id") for each in collector.spans}

            wait_until(lambda: traced_ids() >= request_ids)
            lines = [each for each in cluster.output.splitlines() if '"request_id"' in each]
            logged = {json.loads(each[each.index('{"time"') :])["request_id"] for each in lines}
            assert (len(logged), logged) == (REQUESTS, request_ids)
            assert KEY not in cluster.output


def ask(cluster, seed):
    """Returns the id that the request was given."""
    response = cluster.client.with_options(api_key=KEY).completions.with_raw_response.create(
        model="tiny", prompt=random_prompt(100, seed), extra_headers={"Connection": "close"}
    )
    return response.headers["x-request-id"]
