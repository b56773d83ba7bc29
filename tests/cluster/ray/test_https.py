"""HTTPS on the API's port."""

import json
import os
import shutil
import ssl
import subprocess
from http.client import HTTPException, HTTPSConnection
from pathlib import Path

import pytest

from cluster.ray.https import Certificate
from protocol.errors import SetupError
from router.settings import HttpsSettings
from tests.support.certificates import save_certificate
from tests.support.cluster import BATON
from tests.support.live_scaling import run_redeployable
from tests.support.waiting import wait_until


def test_unusable_files_are_refused_with_the_cause(tmp_path):
    ours, other = save_certificate(tmp_path / "ours"), save_certificate(tmp_path / "other")
    ours.check()
    with pytest.raises(SetupError, match=r"key_file .*absent: No such file"):
        HttpsSettings(ours.cert_file, f"{tmp_path}/absent").check()
    with pytest.raises(SetupError, match="its private key"):
        HttpsSettings(ours.cert_file, other.key_file).check()


def test_haproxy_is_given_only_a_whole_renewal(tmp_path):
    certificate, https = Certificate(), HttpsSettings(f"{tmp_path}/cert.pem", f"{tmp_path}/key.pem")
    assert not certificate.update(None)
    assert certificate.update(https)
    assert (certificate.is_missing, certificate.path) == (True, None)
    save_certificate(tmp_path)
    assert (certificate.update(https), certificate.is_missing) == (True, False)
    first, renewed = Path(certificate.path).read_text(), save_certificate(tmp_path / "renewed")
    shutil.copy(renewed.cert_file, tmp_path)
    assert (certificate.update(https), Path(certificate.path).read_text()) == (False, first)
    shutil.copy(renewed.key_file, tmp_path)
    assert certificate.update(https)
    assert Path(renewed.cert_file).read_text() in Path(certificate.path).read_text()
    assert certificate.update(None)
    assert (certificate.is_missing, certificate.path) == (False, None)


def request(port, authority, path, body=None):
    context = ssl.create_default_context(cafile=authority)
    connection = HTTPSConnection("127.0.0.1", port, context=context, timeout=60)
    connection.request("POST" if body else "GET", path, body and json.dumps(body))
    return connection.getresponse()


def is_trusted(port, authority):
    try:
        with request(port, authority, "/ready") as response:
            return response.status == 200
    except OSError:
        return False


def status(port, **env):
    command = [*BATON, "status", "--url", f"https://127.0.0.1:{port}"]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_https_through_a_renewal_a_crash_and_redeployments(tmp_path, word_model):
    first, renewed = save_certificate(tmp_path), save_certificate(tmp_path / "renewed")
    router = {"https": {"cert_file": "cert.pem", "key_file": "key.pem"}}
    config = {"model": str(word_model), "engine": "sim", "sim": {"step_ms": 100}, "router": router}
    config["pools"] = {"decode": {}}
    with run_redeployable(tmp_path, config) as cluster:
        port = cluster.port
        assert f"ready at https://127.0.0.1:{port}/v1" in cluster.output
        for probe in ("/-/healthz", "/health", "/ready"):
            with request(port, first.cert_file, probe) as response:
                assert response.status == 200
        assert not is_ready_over_plain_http(cluster)
        assert "decode" in status(port, SSL_CERT_FILE=first.cert_file).stdout
        assert "set SSL_CERT_FILE" in status(port).stderr

        body = {"prompt": "river", "max_tokens": 200, "ignore_eos": True, "stream": True}
        with request(port, first.cert_file, "/v1/completions", body) as stream:
            assert not is_trusted(port, renewed.cert_file)
            for name in (renewed.cert_file, renewed.key_file):
                shutil.copy(name, tmp_path)
            wait_until(lambda: is_trusted(port, renewed.cert_file))
            assert cluster_is_streaming(port, renewed.cert_file)
            assert stream.read().endswith(b"data: [DONE]\n\n")

        for process in cluster.processes("haproxy"):
            process.kill()
        wait_until(lambda: is_trusted(port, renewed.cert_file))

        removal = cluster.serve_again(config | {"router": {}}, wait_s=0)
        assert (removal.returncode, "removes HTTPS" in removal.stderr) == (0, True)
        wait_until(lambda: is_ready_over_plain_http(cluster))
        https = {"cert_file": renewed.cert_file, "key_file": renewed.key_file}
        cluster.redeploy(config | {"router": {"https": https}})
        wait_until(lambda: is_trusted(port, renewed.cert_file))
        assert not is_ready_over_plain_http(cluster)


def is_ready_over_plain_http(cluster):
    try:
        return cluster.get("/ready")["status"] == "ready"
    except (OSError, HTTPException):
        return False


def cluster_is_streaming(port, authority):
    with request(port, authority, "/v1/cluster") as response:
        return any(each["active_requests"] for each in json.load(response)["workers"])
