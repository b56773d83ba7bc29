"""What each deployment is given, and which ones Serve's own rule would restart after a change."""

import shutil
import subprocess
import sys
from copy import deepcopy
from types import SimpleNamespace

import pytest
import yaml
from ray.serve._private import application_state
from ray.serve._private.build_app import build_app
from ray.serve._private.version import DeploymentVersion
from tokenizers import Tokenizer

from cluster.app import build
from cluster.config.changes import Running, compare
from cluster.config.file import parse_config
from cluster.config.parts import deployment_parts
from cluster.ray.serve_config import serve_config
from cluster.ray.versions import part_digests_in, running_versions, use_own_versions
from router.live_settings import LiveSettings

OPS = {"name": "ops", "api_key_env": "OPS_KEY"}
NOTICES = {}
PINNED = SimpleNamespace(pin=NOTICES.__setitem__, notice=NOTICES.get)
EVERYTHING = ["router", "prefill", "decode"]


@pytest.fixture(autouse=True)
def _hook(monkeypatch):
    monkeypatch.setenv("OPS_KEY", "key-of-ops")
    monkeypatch.setattr("cluster.app.usable_cores", lambda: 12)
    monkeypatch.setattr("cluster.ray.versions.RayRegistry", lambda _app_name: PINNED)
    name = "deploy_args_to_deployment_info"
    monkeypatch.setattr(application_state, name, getattr(application_state, name))
    use_own_versions()


class Deployed:
    """An application as Serve's controller holds it after building it."""

    def __init__(self, keys):
        self.application = serve_config(parse_config(keys), host="127.0.0.1")["applications"][0]
        built = build_app(build(self.application["args"]), name="baton")
        self.specs, self.versions, self.details = {}, {}, {}
        for deployment in built.deployments:
            config = deepcopy(deployment._deployment_config)
            config.version = f"Serve's digest of {self.application['args']}"
            info = application_state.deploy_args_to_deployment_info(
                deployment.name,
                config.to_proto_bytes(),
                deployment._replica_config.to_proto_bytes(),
                "job",
                app_name="baton",
            )
            options = info.replica_config.ray_actor_options
            self.specs[deployment.name] = deployment.init_args[0]
            self.versions[deployment.name] = DeploymentVersion(info.version, config, options)
            self.details[deployment.name] = {"deployment_config": {"ray_actor_options": options}}

    def restarts_for(self, new):
        return [n for n in EVERYTHING if self.versions[n].requires_actor_restart(new.versions[n])]


def decode(**keys):
    return {"pools": {"prefill": {}, "decode": keys}}


@pytest.mark.parametrize(
    ("change", "restarts"),
    [
        (decode(max_replicas=4) | {"autoscaling": {"downscale_delay_s": 5}}, []),
        ({"tenants": [OPS], "slo": {"tpot_ms": 30}, "api": {"model_aliases": ["x"]}}, []),
        ({"api": {"model_aliases": ["x"]}, "served_name": "y"}, ["router"]),
        ({"slo": {"tpot_ms": 30}, "router": {"split": "never"}}, ["router"]),
        ({"pools": {"prefill": {}, "decode": {}, "more": {"role": "decode"}}}, ["router"]),
        (decode(step_tokens=1024), ["decode"]),
        (decode(max_context_tokens=256), ["router", "decode"]),
        (decode(labels={"rack": "a"}), ["router", "decode"]),
        ({"dtype": "float32"}, ["prefill", "decode"]),
        ({"block_tokens": 16}, EVERYTHING),
    ],
    ids=str,
)
def test_a_change_restarts_what_it_affects_and_baton_says_so(word_model, change, restarts):
    keys = {"model": str(word_model), "engine": "sim"}
    before, after = Deployed(keys), Deployed(keys | change)
    assert before.restarts_for(after) == restarts
    # A replica that stays up must come to have what a new one would be given.
    live = LiveSettings.decode(NOTICES["settings"])
    before.specs["router"] = live.over(before.specs["router"])
    assert [name for name in EVERYTHING if before.specs[name] != after.specs[name]] in (
        restarts,
        restarts[1:],  # a pool's labels reach the routers outside their spec
    )
    versions = running_versions({"deployments": before.details}, PINNED)
    running = Running(before.application, part_digests_in(versions))
    assert compare(running, after.application).restarts == restarts


def test_the_running_versions_are_known_while_serve_builds_and_lists_no_deployment(word_model):
    running = Deployed({"model": str(word_model), "engine": "sim"})
    listed = running_versions({"deployments": running.details}, PINNED)
    assert set(listed) == set(EVERYTHING)
    assert running_versions({"deployments": {}}, PINNED) == listed


def test_routers_do_not_restart_alone_with_another_tokeniser(word_model, tmp_path):
    folder = shutil.copytree(word_model, tmp_path / "model")
    keys = {"model": str(folder), "engine": "sim"}
    before = Deployed(keys)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["brand-new"])
    tokenizer.save(str(folder / "tokenizer.json"))
    assert before.restarts_for(Deployed(keys | {"tenants": [OPS]})) == EVERYTHING


def test_a_pool_is_told_nothing_of_tenants_or_of_other_pools():
    parts = deployment_parts(parse_config(decode(step_tokens=512) | {"tenants": [OPS]}))
    assert parts["prefill"] == {"pools": {"prefill": {"role": "prefill"}}}
    assert parts["decode"] == {"pools": {"decode": {"role": "decode", "step_tokens": 512}}}
    assert "tenants" not in parts["router"]
    assert "step_tokens" not in parts["router"]["pools"]["decode"]


def test_the_arguments_may_name_a_file(word_model, tmp_path):
    (path := tmp_path / "b.yaml").write_text(
        yaml.safe_dump({"model": str(word_model), "engine": "sim"})
    )
    built = build_app(build({"config": str(path)}), name="baton")
    assert {each.name for each in built.deployments} == set(EVERYTHING)


def test_torch_is_not_imported_before_a_worker_sets_its_thread_count():
    modules = "prefill.deployment, decode.deployment, cluster.ray.registry, cluster.ray.secret"
    program = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
