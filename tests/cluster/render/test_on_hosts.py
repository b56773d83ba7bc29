"""A real `ray up` and `ray down`, on three hosts that have Python's libraries but no Baton."""

import json
import shlex
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress

import pytest
import yaml

from cluster.render.node_commands import DEPLOY_COMMAND
from tests.cluster.render.launching import CHECKOUT, write_program
from tests.support.cluster import one_cluster_at_a_time
from tests.support.hosts import HOME, SSH_KEY, run_hosts
from tests.support.waiting import wait_until
from tests.support.workers import random_prompt

pytestmark = [pytest.mark.fleet, pytest.mark.timeout(1800)]

API_KEY = "sk-$HOME-'quoted'"
HUB_TOKEN = "hf_of_this_test"
_VENV = f"{HOME}/baton-node/venv"
_OPERATOR = {"PYTHONPATH": str(CHECKOUT), "RAY_USAGE_STATS_ENABLED": "0"}


def prepare_host(host, wheels):
    """With no route out, pip finds the build back end in a folder, and all else installed."""
    shutil.copytree(wheels, host.home / "wheels")
    (host.home / ".pip").mkdir()
    (host.home / ".pip/pip.conf").write_text(f"[global]\nno-index=1\nfind-links={HOME}/wheels\n")
    venv = host.home / "baton-node/venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    # Such a line adds the folder, and not the editable Baton that a file in it points to.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    write_program(venv / "bin/pip", f"{_VENV}/bin/python", "-m", "pip")
    (venv / "bin/ray").write_text(
        f"#!{_VENV}/bin/python\nfrom ray.scripts.scripts import main\nraise SystemExit(main())\n"
    )
    (venv / "bin/ray").chmod(0o755)


def prepare_operator(operator, word_model):
    shutil.copytree(word_model, operator.home / "model")
    (operator.home / "secrets.env").write_text(f"KEY_A={API_KEY}\r\n")
    (operator.home / ".cache/huggingface").mkdir(parents=True)
    (operator.home / ".cache/huggingface/token").write_text(HUB_TOKEN)
    write_program(operator.home / "bin/baton", sys.executable, "-P", "-m", "cluster.cli")
    write_program(operator.home / "bin/ray", f"{sysconfig.get_path('scripts')}/ray")
    operator.run(
        "chmod 600 secrets.env; openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=baton "
        "-addext subjectAltName=DNS:baton -keyout key.pem -out cert.pem"
    )


def configuration(head, prefill, decode):
    return {
        "model": "./model",
        "served_name": "tiny",
        "engine": "sim",
        "router": {"split": "always"},
        "tenants": [{"name": "a", "api_key_env": "KEY_A", "admin": True}],
        "tls": {"cert_file": "cert.pem", "key_file": "key.pem", "ca_file": "cert.pem"},
        "pools": {"prefill": {}, "decode": {}},
        "deploy": {
            "ssh_user": "root",
            "ssh_key": SSH_KEY,
            "secrets_file": "secrets.env",
            "open_files_limit": 8192,
            "head": {"hosts": [head.address]},
            "pools": {
                "prefill": {"hosts": [prefill.address]},
                "decode": {"hosts": [decode.address]},
            },
        },
    }


def operate(operator, script):
    return operator.run(f"PATH=~/bin:$PATH; {script}", env=_OPERATOR, timeout_s=300)


def render(operator, config):
    (operator.home / "baton.yaml").write_text(yaml.safe_dump(config))
    operate(operator, "baton render ray-up -c baton.yaml > cluster.yaml")
    return (operator.home / "cluster.yaml").read_text()


def call(operator, host, path, body=None, key=API_KEY):
    words = ["curl", "-sS", f"http://{host.address}:8000{path}", "-H", "X-Baton-Trace: 1"]
    words += ["-H", f"Authorization: Bearer {key}", "-H", "Content-Type: application/json"]
    return json.loads(operator.run(shlex.join(words + (["-d", json.dumps(body)] if body else []))))


def ray_processes(host):
    names = ("raylet", "gcs_server", "ray::", "haproxy")
    return [line for line in host.commands() if any(name in line for name in names)]


def test_two_commands_start_a_cluster_whose_kv_crosses_hosts(tmp_path, word_model):
    wheels = tmp_path / "wheels"
    subprocess.run([sys.executable, "-m", "pip", "download", "-d", wheels, "hatchling"], check=True)
    with run_hosts(tmp_path, 3) as (operator, hosts):
        head, prefill, decode = hosts
        for host in hosts:
            prepare_host(host, wheels)
        prepare_operator(operator, word_model)
        config = configuration(*hosts)
        rendered = render(operator, config)
        assert not [secret for secret in ("quoted", HUB_TOKEN, "PRIVATE") if secret in rendered]
        with one_cluster_at_a_time():
            operate(operator, "ray up -y cluster.yaml")

            workers = call(operator, head, "/v1/cluster")["workers"]
            nodes = {worker["pool"]: worker["node"] for worker in workers}
            assert nodes == {"prefill": prefill.address, "decode": decode.address}
            body = {"prompt": random_prompt(640), "max_tokens": 8, "temperature": 0}
            split = call(operator, head, "/v1/completions", body)
            assert (split["baton"]["transport"], split["baton"]["transferred_tokens"]) == (
                "nixl",
                640,
            )
            assert split["usage"]["completion_tokens"] == 8
            refused = call(operator, head, "/v1/completions", body, key="wrong")
            assert refused["error"]["code"] == "invalid_api_key"
            for host in hosts:
                where = (
                    "import cluster, huggingface_hub as h; print(cluster.__file__, h.get_token())"
                )
                found = host.run(f'. baton-node/env.sh; python -c "{where}"').split()
                assert (found[0].startswith(_VENV), found[1]) == (True, HUB_TOKEN)
            anyone = head.run("curl -s -o /dev/null -w '%{http_code}' localhost:8265/api/jobs/")
            assert anyone == "401"

            config["pools"]["decode"]["min_replicas"] = 2
            render(operator, config)
            operate(operator, "ray up -y --no-restart cluster.yaml")
            operate(operator, f"ray exec cluster.yaml '{DEPLOY_COMMAND}'")
            grown = call(operator, head, "/v1/cluster")["workers"]
            assert {each["id"] for each in workers} < {each["id"] for each in grown}
            assert [each["node"] for each in grown if each["pool"] == "decode"] == [
                decode.address
            ] * 2

            assert all(map(ray_processes, hosts))
            operate(operator, "ray down -y cluster.yaml")
            # Ray stops only the head. The others give up on it after a minute.
            with suppress(AssertionError):
                wait_until(lambda: not any(map(ray_processes, hosts)), 150)
            assert [ray_processes(each) for each in hosts] == [[], [], []]
