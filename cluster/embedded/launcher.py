"""`baton serve`: checks, fetches the model, and then watches over the process that runs Ray.

Ray runs in a child because it reads its environment on import, takes over the signal handlers and
can block them in native code. This process stays free to answer Ctrl-C at any moment.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec

from cluster.autoscaling.budget import check_gpu_budget
from cluster.config.blueprint import Blueprint, draw_blueprint
from cluster.config.consent import confirm
from cluster.config.file import read_config
from cluster.config.hazards import hazards
from cluster.config.model_files import describe_models, fetch_weights
from cluster.config.parts import shares_spare_gpus
from cluster.config.pinning import pin
from cluster.config.preflight import (
    check_blueprint,
    check_engines_installed,
    check_gpus,
    check_memory,
    check_port,
    check_socat,
    check_tenants_and_pools,
)
from cluster.config.reloading import Reloader
from cluster.config.schema import Config
from cluster.console import cause_of, note, say
from cluster.embedded.environment import WORKER_THREADS, prepare_environment
from cluster.embedded.processes import adopt_orphans, kill_descendants
from cluster.embedded.stopping import (
    drain_cluster,
    ignore_signals,
    interrupt_on_signals,
    say_if_heard,
)
from cluster.embedded.updates import CONFIG_FILE, Update, send_update, write_whole
from cluster.hardware import Gpu, available_host_bytes, local_gpus, usable_cores
from protocol.errors import SetupError
from router.http.open_files import open_files_warning, raise_open_files_limit

# The driver writes here why it gave up.
FAILURE_FILE = "failure.txt"
# The driver writes the cluster's URL here once every worker is ready.
READY_FILE = "ready.txt"
_POLL_S = 0.1
# Ray and HAProxy put sockets deep in the folder, and a socket's path has 107 bytes at most.
_MAX_TEMP_PATH_CHARS = 8

# Is given the cluster's URL and the name that its model is served under.
OnReady = Callable[[str, str], None]


def serve(
    config: Config,
    *,
    dry_run: bool = False,
    on_ready: OnReady | None = None,
    reloader: Reloader | None = None,
    yes: bool = False,
) -> None:
    """Run a cluster until a signal stops it. Raises SetupError if it cannot start or go on."""
    interrupt_on_signals()
    try:
        gpus = local_gpus()
        blueprint = _prepare(config, gpus)
        if dry_run:
            say("This was a dry run: nothing was started.")
            return
        if blueprint.needs_weights:
            say("Fetching the weights")
            _fetch_weights(blueprint)
        reload = partial(_reload_if_saved, reloader, gpus, yes) if reloader else None
        _run(_pin(config, blueprint, reloader), blueprint, gpus, on_ready, reload)
    except KeyboardInterrupt:
        say_if_heard("Stopped.")


def _prepare(config: Config, gpus: list[Gpu]) -> Blueprint:
    check_port(config.router.host, config.router.port)
    if config.router.grpc_port is not None:
        check_port(config.router.host, config.router.grpc_port, "router.grpc_port")
    say(f"Finding {describe_models(config)}")
    blueprint = _checked_blueprint(config, gpus, check_blueprint)
    check_memory(blueprint, gpus, available_host_bytes())
    check_socat()
    if warning := open_files_warning(raise_open_files_limit()):
        note(f"Warning: {warning}")
    for spec in blueprint.pools:
        engine = spec.engine
        device = f"{engine.gpus:g} GPU each" if engine.gpus else "the CPU"
        least, most = engine.pool.min_replicas, engine.pool.most_replicas
        count = f"{least} to {most}" if most > least else least
        say(f"Pool {spec.pool_name}: {count} x {engine.name} engine on {device}")
    return blueprint


def _checked_blueprint(
    config: Config, gpus: list[Gpu], check: Callable[[Blueprint], None]
) -> Blueprint:
    """Runs the checks that a running cluster can pass too."""
    if config.router.https:
        config.router.https.check()
    if config.tls:
        config.tls.check()
    check_engines_installed(config)
    blueprint = draw_blueprint(config, len(gpus))
    check(blueprint)
    check_gpu_budget(_with_gpu_shares(config, blueprint))
    check_gpus(blueprint, gpus)
    return blueprint


def _reload_if_saved(reloader: Reloader, gpus: list[Gpu], yes: bool, folder: Path) -> None:
    if not reloader.is_saved():
        return
    try:
        running = read_config(folder / CONFIG_FILE)
        config = _keeping_gpu_shares(reloader.read(), running)
        # Serve's build checks the tokenisers, and a revoked key should not wait for that.
        blueprint = _checked_blueprint(config, gpus, check_tenants_and_pools)
        config = _pin(config, blueprint, reloader)
        found = list(hazards(running, config))
        for each in found:
            note(f"Warning: {each.text}")
        if not yes:
            confirm(found, is_reload=True)
        has_agreed = yes or any(each.removes_protection for each in found)
        send_update(folder, Update(config, may_remove_protection=has_agreed))
    except Exception as error:  # nothing in a saved file may stop the cluster
        send_update(folder, Update(refusal=cause_of(error)))


def _pin(config: Config, blueprint: Blueprint, reloader: Reloader | None) -> Config:
    pinned = pin(_with_gpu_shares(config, blueprint), blueprint.sources)
    if reloader:
        reloader.keep_commits(config, pinned)
    return pinned


def _keeping_gpu_shares(config: Config, running: Config) -> Config:
    """Otherwise a new model would be given a part of the others' shares, and restart them all."""
    before = running.deployed_pools()
    return _with_shares(
        config,
        {
            name: share
            for name, pool in config.deployed_pools().items()
            if name in before and shares_spare_gpus(config, pool)
            if (share := before[name].gpus_per_worker) and share <= 1
        },
    )


def _with_gpu_shares(config: Config, blueprint: Blueprint) -> Config:
    """Shares follow from the pools' sizes, which the application is not told."""
    shares = {spec.pool_name: spec.engine.gpus for spec in blueprint.pools if spec.engine.gpus}
    return _with_shares(config, shares)


def _with_shares(config: Config, shares: dict[str, float]) -> Config:
    replace = msgspec.structs.replace

    def change(model: Config) -> Config:
        own = shares.keys() & model.pools.keys()
        changed = {name: replace(model.pools[name], gpus_per_worker=shares[name]) for name in own}
        return replace(model, pools=model.pools | changed)

    return config.map_models(change)


def _fetch_weights(blueprint: Blueprint) -> None:
    """One model's missing weights do not keep the others from starting."""
    models, errors = blueprint.by_model(), []
    for name, model in models.items():
        try:
            with blueprint.naming(name):
                if model.needs_weights:
                    fetch_weights(model.router.model)
        except SetupError as error:
            errors.append(error)
    if len(errors) == len(models):
        raise errors[0]
    for each in errors:
        note(f"Warning: {each}")


def _run(
    pinned: Config,
    blueprint: Blueprint,
    gpus: list[Gpu],
    on_ready: OnReady | None,
    reload: Callable[[Path], None] | None,
) -> None:
    threads = max(1, usable_cores() // max(1, blueprint.worker_count))
    short = len(tempfile.gettempdir()) <= _MAX_TEMP_PATH_CHARS
    folder = Path(tempfile.mkdtemp(prefix="baton-", dir=None if short else "/tmp"))
    keep_logs = False
    adopt_orphans()
    try:
        write_whole(folder / CONFIG_FILE, pinned)
        # In its own folder, where no `router.py` of the user's can shadow our packages; in its own
        # session, so that Ctrl-C comes to us alone. A byte on its standard input asks it to drain,
        # and the end of that input tells it that we were killed.
        driver = subprocess.Popen(
            [sys.executable, "-m", "cluster.embedded.driver", str(len(gpus))],
            cwd=folder,
            env=prepare_environment(folder)
            | {"PYTHONPATH": _python_path(), WORKER_THREADS: str(threads)},
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        try:
            if on_ready and (url := _wait_for_url(driver, folder)):
                on_ready(url, blueprint.routing.usual_name)
            while reload and driver.poll() is None:
                reload(folder)
                time.sleep(_POLL_S)
            status = driver.wait()
        except KeyboardInterrupt:
            drain_cluster(
                driver, folder, read_config(folder / CONFIG_FILE).router.shutdown_timeout_s
            )
            raise
        keep_logs = True
        failure = folder / FAILURE_FILE
        cause = failure.read_text() if failure.exists() else f"Ray exited with status {status}"
        raise SetupError(f"{cause} (logs: {folder}/session_latest/logs)")
    finally:
        ignore_signals()
        kill_descendants()
        if not keep_logs:
            shutil.rmtree(folder, ignore_errors=True)


def _wait_for_url(driver: subprocess.Popen[bytes], folder: Path) -> str | None:
    """Returns None if the driver exits before the cluster is ready."""
    ready = folder / READY_FILE
    while driver.poll() is None:
        if ready.exists() and (url := ready.read_text()):
            return url
        time.sleep(_POLL_S)
    return None


def _python_path() -> str:
    """Ours, made independent of the working folder."""
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return os.pathsep.join(str(Path(entry).resolve()) for entry in entries if entry)
