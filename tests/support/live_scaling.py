"""For tests that deploy again to a live cluster, and keep it busy meanwhile."""

import os
import secrets
import subprocess
import sys
import threading
from contextlib import contextmanager

import yaml

from tests.support.cluster import BATON, run_cluster
from tests.support.workers import random_prompt

_STOP_REPLICAS = """
import sys, ray
ray.init(sys.argv[1], namespace="serve")
for name in ray.util.list_named_actors():
    if name.startswith(f"SERVE_REPLICA::baton#{sys.argv[2]}#"):
        ray.get(ray.get_actor(name).perform_graceful_shutdown.remote())
"""


@contextmanager
def run_redeployable(folder, config):
    """The cluster gets a `redeploy`, which runs `baton serve --address` against it.

    Its `serve_again` does the same with more flags, and returns the process however it ended.
    Its `watching` keeps that command running with `--reload`, and yields the process.
    Its `stop_unrecorded` stops a deployment's replicas as a controller does that then dies.
    """
    env = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    with run_cluster(folder, config, env=env) as cluster:
        (raylet,) = cluster.processes("raylet")
        (flag,) = [each for each in raylet.cmdline() if each.startswith("--gcs-address=")][:1]
        address = flag.partition("=")[2]
        flags = ["--port", str(cluster.port), "--address", address]

        def serve_again(config, *more_flags, stdin=subprocess.DEVNULL, wait_s=200):
            (folder / "again.yaml").write_text(yaml.safe_dump(config))
            return subprocess.run(
                [*BATON, "serve", "-c", "again.yaml", *flags, "--wait", str(wait_s), *more_flags],
                cwd=folder,
                env=os.environ | env,
                stdin=stdin,
                capture_output=True,
                text=True,
                timeout=wait_s + 200,
            )

        @contextmanager
        def watching(path, stdin):
            command = [*BATON, "serve", "-c", path, *flags, "--reload"]
            with path.with_suffix(".log").open("w") as log:
                streams = {"stdin": stdin, "stdout": log, "stderr": log}
                process = subprocess.Popen(command, env=os.environ | env, **streams)
            try:
                yield process
            finally:
                process.kill()
                process.wait()

        def redeploy(config, wait_s=200):
            result = serve_again(config, wait_s=wait_s)
            assert result.returncode == 0, result.stdout + result.stderr
            return result.stdout

        def stop_unrecorded(deployment):
            command = [sys.executable, "-c", _STOP_REPLICAS, address, deployment]
            subprocess.run(command, env=os.environ | env, check=True, timeout=200)

        cluster.redeploy, cluster.stop_unrecorded = redeploy, stop_unrecorded
        cluster.serve_again, cluster.watching = serve_again, watching
        yield cluster


def pool(cluster, name):
    return next(each for each in cluster.get("/v1/cluster")["pools"] if each["name"] == name)


def ids(cluster, kind):
    return {each["id"] for each in cluster.get("/v1/cluster")[kind]}


@contextmanager
def traffic(cluster, prompt_tokens=64, max_tokens=4, gap_s=0.25):
    """Sends a new prompt every `gap_s`. On leaving, every one must have been answered in full."""
    replies, failures, senders, done = [], [], [], threading.Event()

    def send():
        prompt = random_prompt(prompt_tokens, secrets.randbits(32))
        try:
            reply = cluster.client.completions.create(
                model="tiny", prompt=prompt, max_tokens=max_tokens, temperature=0, timeout=120
            )
            assert reply.usage.completion_tokens == max_tokens
            replies.append(reply)
        except Exception as error:
            failures.append(error)

    def keep_sending():
        while not done.is_set():
            senders.append(threading.Thread(target=send))
            senders[-1].start()
            done.wait(gap_s)

    pacer = threading.Thread(target=keep_sending)
    pacer.start()
    try:
        yield replies
    finally:
        done.set()
        pacer.join()
        for sender in senders:
            sender.join()
    assert failures == []
    assert replies
