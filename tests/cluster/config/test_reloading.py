from unittest import mock

import pytest

from cluster.config import reloading
from cluster.config.changes import Running
from cluster.config.consent import confirm
from cluster.config.file import parse_config, read_config
from cluster.config.hazards import hazards
from cluster.config.reloading import Reloader
from cluster.embedded import driver, launcher
from cluster.embedded.launcher import _keeping_gpu_shares
from cluster.embedded.updates import CONFIG_FILE, take_update, write_whole
from cluster.ray import remote
from protocol.errors import SetupError


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(reloading, "POLL_S", 0)
    (path := tmp_path / "baton.yaml").write_text("block_tokens: 4")
    return path


def test_a_save_is_noticed_once_however_it_is_made(path):
    reloader = Reloader(path, read_config)
    assert not reloader.is_saved()
    path.write_text("block_tokens: 16")
    assert (reloader.is_saved(), reloader.read().block_tokens) == (True, 16)
    assert not reloader.is_saved()
    (other := path.with_name("other")).write_text("block_tokens: 64")
    other.replace(path)
    assert (reloader.is_saved(), reloader.read().block_tokens) == (True, 64)


def test_an_empty_or_missing_file_is_not_taken_for_the_defaults(path):
    reloader = Reloader(path, read_config)
    path.write_text("# nothing\n")
    with pytest.raises(SetupError, match="is empty"):
        reloader.read()
    path.unlink()
    with pytest.raises(SetupError, match="cannot read"):
        reloader.read()
    assert not reloader.is_saved()


def test_a_save_keeps_the_hubs_commit_until_the_file_asks_for_another(path):
    path.write_text("model: org/a")
    reloader = Reloader(path, read_config)
    reloader.keep_commits(reloader.read(), parse_config({"model": "org/a", "revision": "c1"}))
    assert reloader.read().revision == "c1"
    path.write_text("model: org/a\nmodels: {same: {}, next: {revision: v2}, other: {model: org/b}}")
    assert [each.revision for each in reloader.read().by_model().values()] == ["c1", "v2", None]


def test_with_no_terminal_a_reload_may_remove_a_model_but_not_authentication():
    keyed = {"tenants": [{"name": "a", "api_key_env": "A"}], "models": {"a": {}}}
    running = parse_config(keyed | {"models": {"a": {}, "b": {}}})
    confirm(list(hazards(running, parse_config(keyed))), is_reload=True)
    opened = list(hazards(running, parse_config(keyed | {"tenants": []})))
    confirm(opened)
    with pytest.raises(SetupError, match=r"removes authentication.*only with --yes"):
        confirm(opened, is_reload=True)


def test_a_new_model_is_given_none_of_a_running_pools_gpu():
    running = parse_config({"served_name": "a", "pools": {"decode": {"gpus_per_worker": 0.5}}})
    saved = parse_config(
        {"served_name": "a", "pools": {"decode": {}}, "models": {"a": {}, "b": {}}}
    )
    pools = _keeping_gpu_shares(saved, running).deployed_pools()
    assert {n: pool.gpus_per_worker for n, pool in pools.items()} == {
        "decode": 0.5,
        "b-decode": None,
    }


@pytest.mark.parametrize("yes", [False, True])
def test_a_save_cannot_undo_authentication_that_is_just_being_added(
    path, word_model, monkeypatch, yes
):
    keyless = {"model": str(word_model), "engine": "sim"}
    keyed = parse_config(keyless | {"tenants": [{"name": "a", "api_key_env": "A"}]})
    reloader = Reloader(path, read_config)
    # The driver is still applying `keyed`, so the launcher sees no tenants to lose.
    write_whole(path.parent / CONFIG_FILE, parse_config(keyless))
    write_whole(path, keyless)
    launcher._reload_if_saved(reloader, [], yes, path.parent)

    running = Running(driver.serve_document(keyed)["applications"][0], {})
    monkeypatch.chdir(path.parent)
    monkeypatch.setattr(driver, "running_application", lambda _: running)
    with (
        mock.patch.multiple(driver, _check_node=mock.DEFAULT, watch=mock.DEFAULT),
        mock.patch.object(driver, "apply_changes") as apply,
        mock.patch("cluster.ray.applying.report_refusal") as refuse,
    ):
        driver._reload(take_update(path.parent))
    assert (apply.called, "removes authentication" in str(refuse.call_args)) == (yes, not yes)


@pytest.mark.parametrize("dry_run", [False, True])
def test_the_cluster_is_told_of_a_fault_that_is_found_after_connecting(word_model, dry_run):
    tenant = {"name": "a", "api_key_env": "A", "models": ["misspelt"]}
    config = parse_config({"model": str(word_model), "engine": "sim", "tenants": [tenant]})
    with (
        mock.patch.multiple(remote, _connect=mock.DEFAULT, _check_host=mock.DEFAULT),
        mock.patch.object(remote, "report_refusal") as report,
        pytest.raises(SetupError, match="misspelt") as refusal,
    ):
        remote.serve(lambda: config, "auto", 0, dry_run=dry_run)
    assert report.call_args_list == ([] if dry_run else [mock.call(refusal.value)])
