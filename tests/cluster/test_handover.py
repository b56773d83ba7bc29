"""A replica of a real cluster finds its peers, and leaves them its cache when it is drained."""

import urllib.request

import pytest

from tests.support.cluster import run_cluster
from tests.support.waiting import wait_until
from tests.support.workers import random_prompt

pytestmark = [pytest.mark.slow, pytest.mark.cluster, pytest.mark.timeout(900)]


def test_a_prompt_is_still_cached_after_its_worker_has_been_replaced(tmp_path, word_model):
    config = {"model": str(word_model), "engine": "sim", "pools": {"decode": {"min_replicas": 2}}}
    with run_cluster(tmp_path, config) as cluster:

        def complete():
            return cluster.client.completions.create(
                model=None, prompt=random_prompt(1000), max_tokens=8, temperature=0
            )

        first = complete()
        holder = first.baton["decode_worker"]
        url = f"{cluster.url}/v1/cluster/workers/{holder}/drain"
        urllib.request.urlopen(url, data=b"", timeout=30).close()
        wait_until(lambda: holder not in [each["id"] for each in cluster.workers()], 120)
        second = complete()
        assert second.usage.prompt_tokens_details.cached_tokens == 992
        assert second.choices[0].text == first.choices[0].text
