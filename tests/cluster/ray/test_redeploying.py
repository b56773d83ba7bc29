"""`baton serve --address` on a cluster that already serves another configuration."""

import os
import pty
import shutil
import signal
import urllib.error
from contextlib import suppress

import pytest
import yaml

from tests.support.live_scaling import run_redeployable
from tests.support.reloading import call, tenant
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_another_model_or_no_tenants_needs_consent_at_a_terminal(tmp_path, word_model, monkeypatch):
    monkeypatch.setenv("OPS_KEY", "key-of-ops")
    keyless = {"model": str(word_model), "engine": "sim", "pools": {"decode": {}}}
    production = keyless | {"tenants": [{"name": "ops", "api_key_env": "OPS_KEY"}]}
    other = keyless | {"model": str(shutil.copytree(word_model, tmp_path / "other"))}

    def at_a_terminal(typed, config, *flags):
        keyboard, terminal = pty.openpty()
        try:
            os.write(keyboard, typed)
            return cluster.serve_again(config, *flags, stdin=terminal, wait_s=0)
        finally:
            os.close(keyboard)
            os.close(terminal)

    def model_without_a_key():
        with suppress(urllib.error.HTTPError):
            return cluster.get("/v1/models")["data"][0]["id"]

    with run_redeployable(tmp_path, production) as cluster:
        dry = cluster.serve_again(other, "--dry-run")
        assert dry.returncode == 0, dry.stderr
        assert f'model: "{word_model}" -> "{other["model"]}"' in dry.stdout
        assert "tenants.ops: removed" in dry.stdout
        assert "replaces the model" in dry.stderr
        assert "removes authentication" in dry.stderr

        declined = at_a_terminal(b"\n", other)
        assert (declined.returncode, "Deploy anyway?" in declined.stderr) == (1, True)
        assert "already has this configuration" in cluster.redeploy(production)
        assert model_without_a_key() is None

        scripted = cluster.serve_again(keyless, wait_s=0)
        assert (scripted.returncode, "removes authentication" in scripted.stderr) == (0, True)
        wait_until(lambda: model_without_a_key() == keyless["model"])

        forced = at_a_terminal(b"n\n", other, "--yes")
        assert (forced.returncode, "Deploy anyway?" in forced.stderr) == (0, False)
        wait_until(lambda: model_without_a_key() == other["model"])

        # Routers from a later deployment hear of the stop too, and idle ones need no time.
        cluster.process.send_signal(signal.SIGTERM)
        assert cluster.process.wait(15) == 0


def test_reload_applies_each_save_asks_its_terminal_and_outlives_a_refusal(tmp_path, word_model):
    keyless = {"model": str(word_model), "engine": "sim", "pools": {"decode": {}}}
    (path := tmp_path / "watched.yaml").write_text(yaml.safe_dump(keyless))
    keyboard, terminal = pty.openpty()

    def wait_for(text):
        wait_until(lambda: text in path.with_suffix(".log").read_text(), 200)

    def status_for(key):
        return call(f"{cluster.url}/v1/models", key)[0]

    with (
        os.fdopen(keyboard, "wb", buffering=0) as keys,
        os.fdopen(terminal, "rb") as stdin,
        run_redeployable(tmp_path, keyless) as cluster,
        cluster.watching(path, stdin) as watcher,
    ):
        wait_for("Watching")
        path.write_text("pools: [")
        wait_for("The running configuration stays in force")

        path.write_text(yaml.safe_dump(keyless | {"tenants": [tenant("a", "key")]}))
        wait_for("The changes are in force")
        assert (status_for("key"), status_for("other")) == (200, 401)

        path.write_text(yaml.safe_dump(keyless))
        wait_for("Deploy anyway?")
        keys.write(b"n\n")
        wait_for("nothing was deployed")
        assert status_for("other") == 401

        path.touch()
        keys.write(b"y\n")
        wait_until(lambda: status_for("other") == 200)
        watcher.send_signal(signal.SIGINT)
        assert (watcher.wait(30), status_for("other")) == (0, 200)
