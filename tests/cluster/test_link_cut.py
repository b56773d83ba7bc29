"""A Ray cluster of three hosts, with the link between its two workers cut while KV crosses it."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from cluster.embedded.environment import prepare_environment
from tests.support.cluster import Cluster, one_cluster_at_a_time
from tests.support.tiny_models import reference_tokens, save_tiny_model
from tests.support.waiting import wait_until
from tests.support.word_model import ids_of, save_word_tokenizer
from tests.support.workers import random_prompt

pytestmark = [pytest.mark.slow, pytest.mark.isolated, pytest.mark.timeout(900)]
BIN = Path(sys.executable).parent
HEAD = "192.0.2.1"


class Host:
    """A network namespace on the head's bridge. All end with the test's own namespaces."""

    def __init__(self, name, address):
        self.name, self.address = name, address
        self._pid = subprocess.Popen(["unshare", "--net", "sleep", "infinity"]).pid
        ours = Path("/proc/self/ns/net").readlink()
        wait_until(lambda: Path(f"/proc/{self._pid}/ns/net").readlink() != ours)
        shell(f"ip link add name {name} type veth peer name eth0 netns {self._pid}")
        shell(f"ip link set {name} master hub up")
        self.shell(f"ip address add {address}/24 dev eth0; ip link set eth0 up; ip link set lo up")

    def shell(self, line, **options):
        subprocess.run(
            ["nsenter", "-t", str(self._pid), "-n", "sh", "-ec", line], check=True, **options
        )

    def sent_bytes(self):
        (line,) = [
            x for x in Path(f"/proc/{self._pid}/net/dev").read_text().split("\n") if "eth0" in x
        ]
        return int(line.split()[9])


def shell(line, **options):
    subprocess.run(["sh", "-ec", line], check=True, **options)


def start_cluster(folder, home, model, hosts):
    env = prepare_environment(home) | {
        "RAY_TMPDIR": str(home),
        "PATH": f"{BIN}:{os.environ['PATH']}",
    }
    del env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
    # The hosts share a kernel, where UCX would go round the network.
    env |= {"UCX_NET_DEVICES": "eth0", "UCX_TLS": "tcp"}
    start = "ray start --num-cpus 1 --object-store-memory 100000000"
    shell(f"{start} --head --node-ip-address {HEAD}", env=env)
    for host in hosts:
        resources = f"""--resources '{{"accelerator_type:{host.name}": 1}}'"""
        host.shell(
            f"{start} --address {HEAD}:6379 --node-ip-address {host.address} {resources}", env=env
        )
    args = {
        "model": str(model),
        "served_name": "tiny",
        "engine": "builtin",
        "router": {"split": "always"},
        "pools": {
            host.name: {"accelerator": host.name, "gpus_per_worker": 0, "kv_cache_tokens": 4096}
            for host in hosts
        },
    }
    on_head = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}
    application = {
        "import_path": "cluster.app:build",
        "args": args,
        "deployments": [{"name": "router", "ray_actor_options": on_head}],
    }
    document = {"proxy_location": "HeadOnly", "applications": [application]}
    (folder / "serve.yaml").write_text(yaml.safe_dump(document))
    shell(f"serve deploy {folder}/serve.yaml", env=env)
    cluster = Cluster(None, "127.0.0.1", 8000, None)

    def has_both_workers():
        with suppress(OSError):
            return len(cluster.workers()) == 2

    wait_until(has_both_workers, 280)
    return cluster


def test_the_text_is_right_and_the_link_is_used_again_once_it_is_mended(tmp_path):
    model = save_word_tokenizer(save_tiny_model(tmp_path / "tiny", "llama", hidden_size=512))
    shell(f"ip link add name hub type bridge; ip address add {HEAD}/24 dev hub; ip link set hub up")
    prefill, decode = Host("prefill", "192.0.2.2"), Host("decode", "192.0.2.3")
    with one_cluster_at_a_time(), tempfile.TemporaryDirectory(dir="/tmp") as home:
        cluster = start_cluster(tmp_path, Path(home), model, [prefill, decode])

        def complete(seed, tokens=400):
            prompt = random_prompt(tokens, seed)
            reply = cluster.client.completions.create(
                model="tiny", prompt=prompt, temperature=0, extra_body={"ignore_eos": True}
            )
            assert ids_of(reply.choices[0].text) == reference_tokens(model, prompt, 16)
            return reply.baton

        before_bytes = prefill.sent_bytes()
        assert (complete(0)["transport"], cluster.workers("decode")[0]["node"]) == (
            "nixl",
            decode.address,
        )
        kv_bytes = cluster.workers("decode")[0]["received_bytes"]
        assert prefill.sent_bytes() - before_bytes > kv_bytes

        # The next copy takes four seconds, and is cut after a quarter of it.
        prefill.shell(
            f"tc qdisc add dev eth0 root tbf rate {2 * kv_bytes}bit burst 16k latency 50ms"
        )
        before_bytes = prefill.sent_bytes()
        with ThreadPoolExecutor() as threads:
            cut = threads.submit(complete, 1)
            wait_until(lambda: prefill.sent_bytes() - before_bytes > kv_bytes / 4)
            # Frames for an address that no one has are dropped without a word.
            for host, other in ((prefill, decode), (decode, prefill)):
                host.shell(f"ip neigh replace {other.address} lladdr 02:00:00:00:00:01 dev eth0")
            trace = cut.result()
        assert (trace["prefill_worker"] is not None, trace["transferred_tokens"]) == (True, 0)
        assert cluster.workers("decode")[0]["computed_prompt_tokens"] == 400
        assert complete(2)["prefill_worker"] is None
        # Not even the blocks that the cut copy was writing to stay in use.
        cluster.wait_until_idle()

        prefill.shell("tc qdisc del dev eth0 root")
        for host, other in ((prefill, decode), (decode, prefill)):
            host.shell(f"ip neigh del {other.address} dev eth0")
        seeds = iter(range(3, 1000))
        wait_until(lambda: complete(next(seeds), 40)["transport"] == "nixl", 120)
        cluster.wait_until_idle()
