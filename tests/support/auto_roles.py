"""A live `role: auto` pool of two `builtin` workers behind two routers, and a load for it."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from urllib.request import urlopen

from tests.support.cluster import run_cluster
from tests.support.tiny_models import reference_tokens, save_tiny_model
from tests.support.waiting import wait_until
from tests.support.word_model import ids_of, save_word_tokenizer
from tests.support.workers import random_prompt

ROUTERS = 2
_STREAM_PROMPT, _STREAM_TOKENS = random_prompt(16), 100


class AutoPool:
    def __init__(self, cluster, expected_tokens):
        self.cluster = cluster
        # When each finished stream began and ended, in Unix time.
        self.streams = []
        self._expected_tokens = expected_tokens
        self._seeds = itertools.count()
        self._create = partial(
            cluster.client.completions.create,
            model="tiny",
            temperature=0,
            extra_body={"ignore_eos": True},
        )

    def streaming(self):
        """Four clients, each of whose replies must be the one that transformers gives."""
        return _repeating(self._stream, clients=4)

    def sending_long_prompts(self):
        """Enough of them to make a prefill worker pay."""
        return _repeating(self._send_long_prompt, clients=2)

    def next_change(self, earlier):
        """The policy's change after that many earlier ones, once every router shows it."""
        changes = {}

        def is_listed():
            # The next request may reach a router that has not heard of it yet.
            changes.update(enumerate(self.cluster.get("/v1/cluster")["role_changes"]))
            return earlier in changes

        wait_until(is_listed, 200)
        change, routers = changes[earlier], self.cluster.get("/v1/cluster")["routers"]
        assert len(routers) == ROUTERS
        wait_until(lambda: all(_shows(each, change) for each in routers))
        return change

    def streams_during(self, change):
        return sum(began_s < change["unix_time_s"] < ended_s for began_s, ended_s in self.streams)

    def _stream(self):
        began_s = time.time()
        events = self._create(prompt=_STREAM_PROMPT, max_tokens=_STREAM_TOKENS, stream=True)
        text = "".join(each.choices[0].text for each in events if each.choices)
        assert ids_of(text) == self._expected_tokens
        self.streams.append((began_s, time.time()))

    def _send_long_prompt(self):
        reply = self._create(prompt=random_prompt(1000, next(self._seeds)), max_tokens=2)
        assert reply.usage.completion_tokens == 2


@contextmanager
def auto_pool(folder):
    model = save_tiny_model(folder / "tiny", "llama", hidden_size=512, intermediate_size=4096)
    expected_tokens = reference_tokens(save_word_tokenizer(model), _STREAM_PROMPT, _STREAM_TOKENS)
    config = {
        "model": str(model),
        "served_name": "tiny",
        "engine": "builtin",
        "router": {"min_replicas": ROUTERS},
        "pools": {"gpus": {"role": "auto", "min_replicas": 2}},
    }
    with run_cluster(folder, config) as cluster:
        wait_until(lambda: len(cluster.workers("decode")) == 2)
        yield AutoPool(cluster, expected_tokens)


@contextmanager
def _repeating(send, clients):
    """On leaving, it raises the error of any client that had one."""
    done = threading.Event()

    def repeat():
        while not done.is_set():
            send()

    with ThreadPoolExecutor(clients) as threads:
        running = [threads.submit(repeat) for _ in range(clients)]
        try:
            yield
        finally:
            done.set()
    for each in running:
        each.result()


def _shows(router, change):
    with urlopen(f"http://{router['metrics_address']}/metrics", timeout=30) as reply:
        return 'role="{to_role}",worker="{worker}"'.format(**change) in reply.read().decode()
