"""Kubernetes' API server and its etcd, on loopback. No controller, kubelet or operator runs.

Their ports are fixed, so a test that uses them must be marked `isolated`.
"""

import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
import yaml

from tests.support.waiting import wait_until

_PACKAGES = {"etcd": "etcd", "kube-apiserver": "kubernetes-server", "kubectl": "kubernetes-client"}
_ETCD = "http://127.0.0.1:2379"
_TOKEN = "of-this-test"


class ApiServer:
    def __init__(self, folder):
        self._flags = [
            "--server=https://127.0.0.1:6443",
            f"--certificate-authority={folder}/apiserver.crt",
            f"--token={_TOKEN}",
            f"--cache-dir={folder}/cache",
            "--kubeconfig=/dev/null",
        ]

    def kubectl(self, *words, text=None):
        command = ["kubectl", *self._flags, *map(str, words)]
        return subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)

    def run(self, *words, text=None):
        done = self.kubectl(*words, text=text)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def refusal(self, document):
        """Why the server would not take that object. Empty if it would."""
        words = ("create", "--validate=strict", "--dry-run=server", "--filename=-")
        done = self.kubectl(*words, text=yaml.safe_dump(document))
        return done.stderr if done.returncode else ""


@contextmanager
def run_api_server(folder):
    for program, package in _PACKAGES.items():
        if shutil.which(program) is None:
            pytest.fail(f"this test needs {program}: install conda-forge's {package}", False)
    (folder / "tokens.csv").write_text(f"{_TOKEN},admin,admin,system:masters\n")
    key = folder / "accounts.key"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    etcd = [
        "etcd",
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={_ETCD}",
        f"--advertise-client-urls={_ETCD}",
        "--listen-peer-urls=http://127.0.0.1:2380",
    ]
    api_server = [
        "kube-apiserver",
        f"--etcd-servers={_ETCD}",
        f"--cert-dir={folder}",
        "--bind-address=127.0.0.1",
        # It refuses to advertise loopback to a reconciler of its own Service's endpoints.
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.0.0.0/24",
        f"--token-auth-file={folder}/tokens.csv",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--service-account-issuer=https://127.0.0.1:6443",
        # A controller would have to make each namespace's default account.
        "--disable-admission-plugins=ServiceAccount",
    ]
    with ExitStack() as stack:
        processes = []
        for command in (etcd, api_server):
            processes.append(process := stack.enter_context(subprocess.Popen(command)))
            stack.callback(process.kill)
        server = ApiServer(folder)

        def is_ready():
            assert all(process.poll() is None for process in processes)
            return server.kubectl("get", "--raw=/readyz").returncode == 0

        wait_until(is_ready, 120)
        yield server
