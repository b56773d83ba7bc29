"""A real `baton serve --reload`, whose routers can be called one by one."""

import json
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from hashlib import sha256

import psutil
import yaml

from tests.support.cluster import run_cluster
from tests.support.waiting import wait_until


def tenant(name, *keys, **settings):
    digests = [sha256(key.encode()).hexdigest() for key in keys]
    return {"name": name, "api_key_sha256": digests} | settings


def call(url, key, body=None):
    """The status and the text of a POST, or of a GET if there is no body."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Authorization": f"Bearer {key}"})
    try:
        with urllib.request.urlopen(request, timeout=300) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


class Reloading:
    def __init__(self, cluster, folder, config, admin_key):
        self.cluster, self.url, self.folder, self.config = cluster, cluster.url, folder, config
        self._path, self._admin_key = folder / "baton.yaml", admin_key

    def status(self):
        return json.loads(call(f"{self.url}/v1/cluster", self._admin_key)[1])

    def ids(self, kind):
        return {each["id"] for each in self.status()[kind]}

    def router_urls(self):
        """Each router's own HTTP port, which is behind HAProxy's."""
        urls = []
        for router in self.status()["routers"]:
            for each in psutil.Process(router["pid"]).net_connections():
                url = f"http://127.0.0.1:{each.laddr.port}"
                # Its other ports speak gRPC, or have only the metrics.
                with suppress(Exception):
                    if each.status == "LISTEN" and call(f"{url}/health", "")[0] == 200:
                        urls.append(url)
        return urls

    def output_after(self, text):
        return self.cluster.output.partition(text)[2]

    def save(self, config):
        self._path.write_text(config if isinstance(config, str) else yaml.safe_dump(config))

    def change(self, config, is_in_force):
        """Returns the seconds from saving the file until the change is in force."""
        self.save(config)
        saved_s = time.monotonic()
        try:
            wait_until(lambda: time.sleep(0.1) or is_in_force(), 600)
        except AssertionError:
            raise AssertionError(self.cluster.output) from None
        return time.monotonic() - saved_s


@contextmanager
def run_reloading(folder, config, admin_key):
    with run_cluster(folder, config, flags=["--reload"]) as cluster:
        yield Reloading(cluster, folder, config, admin_key)


def stream(url, key, model, prompt, max_tokens):
    """The text and the usage of a streamed completion, which must not fail."""
    body = {"model": model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
    body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    status, text = call(f"{url}/v1/completions", key, body)
    assert status == 200, text
    *events, done = [line[6:] for line in text.splitlines() if line.startswith("data: ")]
    assert done == "[DONE]", text[-500:]
    *chunks, last = map(json.loads, events)
    assert last["usage"]["completion_tokens"] == max_tokens
    return "".join(each["choices"][0]["text"] for each in chunks), last["usage"]


@contextmanager
def repeating(*actions):
    """Calls each action again and again, in a thread of its own. None of them may raise."""
    failures, done = [], threading.Event()

    def repeat(action):
        while not done.wait(0.05):
            try:
                action()
            except Exception as error:
                failures.append(error)

    threads = [threading.Thread(target=repeat, args=(each,)) for each in actions]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert failures == []
