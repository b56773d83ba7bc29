"""What needs a network of its own: that nothing is sent out, and Serve's own commands."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml

from cluster.embedded.environment import prepare_environment
from tests.support.cluster import Cluster, one_cluster_at_a_time, run_cluster
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.isolated, pytest.mark.timeout(900)]
BIN = Path(sys.executable).parent


def test_the_embedded_cluster_sends_nothing_to_any_other_host(tmp_path, word_model):
    # The default route leads to a cable that ends in this namespace, where packets are counted.
    with suppress(OSError):
        Path("/proc/sys/net/ipv6/conf/default/disable_ipv6").write_text("1")
    for command in (
        "link add out type veth peer name nowhere",
        "address add 192.0.2.1/24 dev out",
        "link set out up",
        "link set nowhere up",
        "route add default via 192.0.2.2",
    ):
        subprocess.run(["ip", *command.split()], check=True)

    def packets_sent():
        return psutil.net_io_counters(pernic=True)["out"].packets_sent

    with run_cluster(tmp_path, {"model": str(word_model), "engine": "sim"}) as cluster:
        reply = cluster.client.completions.create(model=str(word_model), prompt="a")
        assert reply.baton["decode_worker"]
        bound = {each.laddr.ip.removeprefix("::ffff:") for each in psutil.net_connections()}
    assert (packets_sent(), bound) == (0, {"127.0.0.1"})
    with socket.socket(type=socket.SOCK_DGRAM) as control:
        control.sendto(b"counted", ("192.0.2.2", 9))
    wait_until(packets_sent)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["run", "deploy"])
def test_serves_own_commands_start_the_application(tmp_path, word_model, command):
    args = {"model": str(word_model), "served_name": "tiny", "engine": "sim"}
    args["router"] = {"split": "always"}
    with one_cluster_at_a_time(), tempfile.TemporaryDirectory(dir="/tmp") as home:
        environment = prepare_environment(Path(home))
        if command == "run":
            # With Serve's defaults: its Python proxy, and no direct ingress.
            environment = {k: v for k, v in environment.items() if not k.startswith("RAY_SERVE")}
            (tmp_path / "baton.yaml").write_text(json.dumps(args))
            line = f"{BIN}/serve run cluster.app:build config={tmp_path}/baton.yaml"
        else:
            applications = [{"import_path": "cluster.app:build", "args": args}]
            (tmp_path / "serve.yaml").write_text(yaml.safe_dump({"applications": applications}))
            line = f"{BIN}/ray start --head && {BIN}/serve deploy serve.yaml && sleep infinity"
        environment |= {"RAY_TMPDIR": home, "PATH": f"{BIN}:{os.environ['PATH']}"}
        with (tmp_path / "log").open("w") as log:
            process = subprocess.Popen(
                line, shell=True, cwd=tmp_path, env=environment, stdout=log, stderr=log
            )
        cluster = Cluster(process, "127.0.0.1", 8000, tmp_path / "log")

        def has_both_workers():
            assert process.poll() is None, cluster.output
            with suppress(OSError):
                return len(cluster.workers()) == 2

        wait_until(has_both_workers, 280)
        chunks = list(cluster.client.completions.create(model="tiny", prompt="a", stream=True))
        assert len("".join(each.choices[0].text for each in chunks).split()) == 16
        assert chunks[-1].baton["transport"] == "nixl"
        for each in psutil.Process(1).children(recursive=True):
            if each.pid != os.getpid():
                with suppress(psutil.NoSuchProcess):
                    each.kill()
