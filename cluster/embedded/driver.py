"""The process that runs Ray for `baton serve`. It works in the cluster's private folder."""

import io
import json
import logging
import os
import re
import shlex
import shutil
import signal
import ssl
import sys
import threading
import time
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from typing import NoReturn, TextIO

import ray

from cluster.config.file import parse_config, read_config
from cluster.config.schema import Config
from cluster.console import cause_of, note, say
from cluster.embedded.environment import REAL_HOME
from cluster.embedded.launcher import FAILURE_FILE, READY_FILE
from cluster.embedded.loopback import confine
from cluster.embedded.processes import adopt_orphans, kill_descendants
from cluster.embedded.stopping import DEPLOYED_FILE, drain_routers
from cluster.embedded.updates import CONFIG_FILE, Update, has_update, take_update, write_whole
from cluster.ray.applying import apply_changes, show_changes, surviving_refusal
from cluster.ray.compat import check_ray, init_in_folder
from cluster.ray.deploying import deploy, failed_models, running_application, serve_document, watch
from cluster.ray.registry import RayRegistry
from cluster.ray.serve_config import APP_NAME
from protocol.errors import SetupError
from router.control.serve_messages import last_line
from worker.engines.registry import required_engine

# Nothing of ours goes through Ray's object store, which would take 30% of memory.
_OBJECT_STORE_BYTES = 128 << 20
_POLL_S = 0.25
# Once every replica runs, the routers need only a discovery round or two.
_CONNECT_TIMEOUT_S = 60
_WATCH_INTERVAL_S = 5
_UPDATE_POLL_S = 0.1


def main() -> NoReturn:
    adopt_orphans()
    sys.stderr = _WithoutServeChatter(sys.stderr)
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    try:
        config = read_config(Path(CONFIG_FILE))
        _start_ray(config, gpu_count=int(sys.argv[1]))
        # Ray's handler would take seconds to shut down what the launcher ends at once.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        deploy(config)
        Path(DEPLOYED_FILE).touch()
        say("Starting the router, and loading the model on each worker")
        watch(config)
        failed = failed_models(config)
        serving = {name: each for name, each in config.by_model().items() if name not in failed}
        _wait_for_workers(config, serving)
        _announce(config, next(iter(serving)))
        # Raises if Ray's head processes die.
        while any(node["Alive"] for node in ray.nodes()):
            for _ in range(round(_WATCH_INTERVAL_S / _UPDATE_POLL_S)):
                time.sleep(_UPDATE_POLL_S)
                if has_update(Path.cwd()):
                    _reload(take_update(Path.cwd()))
        raise SetupError("the local Ray node died")
    except Exception as error:
        Path(FAILURE_FILE).write_text(last_line(str(error)) or type(error).__name__)
    # Ray's exit handlers would wait for processes that the launcher is about to end.
    os._exit(1)


class _WithoutServeChatter(io.TextIOBase):
    """Prints Baton's log lines, and leaves those of Serve's controller to its log files."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._partial_line = ""

    def write(self, text: str) -> int:
        *lines, self._partial_line = (self._partial_line + text).split("\n")
        for line in lines:
            is_controller = re.match(r"(\x1b\[\d+m)*\(ServeController ", line)
            if not is_controller or re.search(
                r"\bscaling (\S+ from \d|is on hold)|\bchanging the role |\bkilling ", line
            ):
                print(line, file=self._stream, flush=True)
        return len(text)

    def fileno(self) -> int:
        return self._stream.fileno()


def _end_with_launcher() -> NoReturn:
    while os.read(sys.stdin.fileno(), 1):
        threading.Thread(target=_drain, daemon=True).start()
    kill_descendants()
    shutil.rmtree(Path.cwd(), ignore_errors=True)
    os._exit(1)


def _drain() -> NoReturn:
    config = read_config(Path(CONFIG_FILE))
    drain_routers(RayRegistry(APP_NAME), config.router.shutdown_timeout_s)
    os._exit(0)


def _start_ray(config: Config, gpu_count: int) -> None:
    # Ray's worker processes do this too, but an error there would not reach the operator.
    confine()
    check_ray()
    say("Starting Ray")
    init_in_folder(
        str(Path.cwd()),
        address="local",
        num_gpus=gpu_count,
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        logging_level=logging.ERROR,
        namespace="serve",
        runtime_env={
            "env_vars": {"HOME": os.environ[REAL_HOME]},
            "worker_process_setup_hook": "cluster.embedded.loopback.confine",
        },
    )
    _check_node(config)


def _reload(update: Update) -> None:
    applied = None
    with surviving_refusal():
        if update.refusal:
            raise SetupError(update.refusal)
        config = parse_config(update.config)
        _check_node(config)
        document = serve_document(config)
        if (running := running_application(document)) is None:
            raise SetupError("Baton's application has been deleted from Serve")
        changes = show_changes(running, document)
        # The launcher may have compared this file with the one before a change that was under way.
        lost = [each.text for each in changes.hazards if each.removes_protection]
        if lost and not update.may_remove_protection:
            raise SetupError(f"{lost[0]} If you meant that, save the file again")
        apply_changes(config, document, running, changes, lambda: has_update(Path.cwd()))
        write_whole(Path(CONFIG_FILE), applied := config)
    try:
        # A model may take minutes to load, and the next change need not wait for that.
        if applied and not watch(applied, lambda *_: has_update(Path.cwd())):
            say("The file has been applied.")
    except Exception as error:  # Serve's controller may be restarting
        note(f"Warning: {cause_of(error)}")


def _check_node(config: Config) -> None:
    resources = ray.cluster_resources()
    for name, pool in config.deployed_pools().items():
        if pool.labels and not pool.labels.items() <= ray.nodes()[0]["Labels"].items():
            raise SetupError(
                f"{config.pool_key(name)}.labels do not match this machine: remove them, "
                "or deploy to a cluster that has such nodes with --address"
            )
        wanted = pool.accelerator
        if wanted and f"accelerator_type:{wanted}" not in resources:
            raise SetupError(
                f"{config.pool_key(name)}.accelerator is {wanted}, "
                "but this machine has none of that type"
            )


def _wait_for_workers(config: Config, models: dict[str, Config]) -> None:
    """Waits until every router, asked through the public port, is connected to every worker."""
    expected = sum(
        pool.min_replicas
        * required_engine(pool.engine or model.engine, pool).workers_per_replica(pool)
        for model in models.values()
        for pool in model.pools.values()
    )
    deadline_s = time.monotonic() + _CONNECT_TIMEOUT_S
    complete_answers = 0
    # HAProxy takes idle routers in turn.
    while complete_answers < config.router.min_replicas:
        if (connected := _connected_workers(config)) is not None and connected >= expected:
            complete_answers += 1
            continue
        if time.monotonic() > deadline_s:
            raise SetupError(
                f"the workers started, but after {_CONNECT_TIMEOUT_S} s "
                "the routers still cannot reach them all"
            )
        complete_answers = 0
        time.sleep(_POLL_S)


def _connected_workers(config: Config) -> int | None:
    """None if the router is not ready. With every model asleep, it can be ready with no worker."""
    connection = _connect(config)
    try:
        # Not /v1/cluster, which with tenants needs an admin's key.
        connection.request("GET", "/ready")
        return int(json.load(connection.getresponse())["workers"])
    except (OSError, HTTPException, ValueError, KeyError):
        return None
    finally:
        connection.close()


def _connect(config: Config) -> HTTPConnection:
    address = _local_host(config), config.router.port
    if config.router.https is None:
        return HTTPConnection(*address, timeout=10)
    # The certificate is for the name that clients use. This call stays here, and carries no key.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return HTTPSConnection(*address, timeout=10, context=context)


def _announce(config: Config, model_name: str) -> None:
    host, scheme = _local_host(config), "https" if config.router.https else "http"
    url = f"{scheme}://{f'[{host}]' if ':' in host else host}:{config.router.port}"
    body = {
        "model": model_name,
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "max_tokens": 32,
    }
    variable = next((each.api_key_env or "API_KEY" for each in config.tenants), None)
    key = f'-H "Authorization: Bearer ${variable}" ' if variable else ""
    say(
        f"\nBaton is ready at {url}/v1 (Ctrl-C stops it). Try:\n\n"
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json' "
        f"{key}-H 'X-Baton-Trace: 1' -d {shlex.quote(json.dumps(body))}\n"
    )
    Path(READY_FILE).write_text(url)


def _local_host(config: Config) -> str:
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.router.host, config.router.host)


if __name__ == "__main__":
    main()
