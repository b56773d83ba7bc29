"""A release of Ray that has moved what Baton patches must stop the start, and not open ports."""

import sys

import pytest
from grpc.aio._server import Server
from ray.serve._private import haproxy, proxy, replica

from cluster.embedded.loopback import confine
from protocol.errors import SetupError
from tests.support.cluster import run_cluster

PATCHED = [
    (haproxy, "HAPROXY_CONFIG_TEMPLATE"),
    (replica, "start_asgi_http_server"),
    (proxy, "start_asgi_http_server"),
]
# Ray 2.55 has no such server.
if hasattr(haproxy, "start_metrics_wsgi_server"):
    PATCHED.append((haproxy, "start_metrics_wsgi_server"))


@pytest.fixture(autouse=True)
def _restore_what_is_patched(monkeypatch):
    for owner, name in [*PATCHED, (Server, "add_insecure_port")]:
        monkeypatch.setattr(owner, name, getattr(owner, name))


def test_the_installed_ray_is_left_with_no_bind_on_every_interface():
    confine()
    assert "bind 127.0.0.1:" in haproxy.HAPROXY_CONFIG_TEMPLATE
    assert "bind :" not in haproxy.HAPROXY_CONFIG_TEMPLATE
    assert "bind *" not in haproxy.HAPROXY_CONFIG_TEMPLATE


@pytest.mark.parametrize(("module", "name"), PATCHED)
def test_a_missing_name_is_refused_and_named(monkeypatch, module, name):
    monkeypatch.delattr(module, name)
    with pytest.raises(SetupError, match=f"on loopback .* {module.__name__}.{name} is missing"):
        confine()


def test_a_missing_module_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, haproxy.__name__, None)
    with pytest.raises(SetupError, match=r"haproxy\.HAPROXY_CONFIG_TEMPLATE is missing"):
        confine()


def test_a_renamed_parameter_is_refused(monkeypatch):
    monkeypatch.setattr(replica, "start_asgi_http_server", lambda app, host: None)
    with pytest.raises(SetupError, match="takes no http_options"):
        confine()


def test_a_bind_of_a_new_kind_is_refused():
    haproxy.HAPROXY_CONFIG_TEMPLATE += "listen more\n  bind [::]:9000\n"
    with pytest.raises(SetupError, match=r"HAProxy would also listen on \[::\]:9000"):
        confine()


@pytest.mark.slow
def test_the_refusal_reaches_the_operator_before_ray_starts(tmp_path, word_model):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'cluster.embedded.driver' in sys.orig_argv:\n"
        "    from ray.serve._private import proxy\n"
        "    del proxy.start_asgi_http_server\n"
    )
    env = {"PYTHONPATH": ":".join([str(tmp_path / "site"), *sys.path])}
    config = {"model": str(word_model), "engine": "sim"}
    with run_cluster(tmp_path, config, env=env, wait=False) as cluster:
        assert cluster.process.wait(200) == 1
    assert "proxy.start_asgi_http_server is missing" in cluster.output
    assert "Starting Ray" not in cluster.output
