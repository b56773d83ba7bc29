"""What Baton adds to each of vLLM's ranks, which are the processes that hold the GPUs.

Only vLLM imports this module, for its `worker_cls`, before it loads the model.
"""

import multiprocessing
import os
import signal
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.worker.gpu_worker import Worker

from worker.engines.vllm.hand_off_state import WORKER_PID_VARIABLE


class Rank(Worker):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, distributed_init_method: str, **arguments: Any) -> None:
        if distributed_init_method.startswith("tcp://"):
            # torch's TCP store would listen on every interface. The ranks are on one node, so they
            # can meet in a file, as they do in later releases of vLLM.
            events = Path(vllm_config.kv_events_config.endpoint.removeprefix("ipc://"))
            distributed_init_method = f"file://{events.with_name('rendezvous')}"
        super().__init__(vllm_config, distributed_init_method=distributed_init_method, **arguments)

    def baton_free_kv(self, request_ids: list[str]) -> list[str]:
        """Ends the connector's hold on these requests' blocks, which its next step then frees.

        vLLM has no call for this: it frees them when they have been read, or after a fixed time.
        Returns the requests whose end has not reached this rank yet, to be asked for again.
        """
        worker = get_kv_transfer_group().connector_worker
        wanted = set(request_ids)
        # vLLM appends a hyphen and random characters to each id.
        held = [each for each in worker._reqs_to_process if each.partition("-")[0] in wanted]
        deadlines = worker._reqs_to_send
        expired = {each: 0.0 for each in held if each in deadlines}
        # They go first, because the connector stops at the first deadline that has not passed.
        worker._reqs_to_send = expired | deadlines | expired
        return [each.partition("-")[0] for each in held if each not in expired]


def _exit_with(worker_pid: int) -> None:
    """vLLM's core outlives a parent that is killed, and would keep the GPU from its successor."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    if parent.pid == worker_pid:
        # With one GPU, this process is the core.
        parent.join()
    else:
        with suppress(psutil.NoSuchProcess):
            psutil.Process(worker_pid).wait()
        if parent.is_alive() and parent.pid:
            os.kill(parent.pid, signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)


if (_pid := int(os.environ.get(WORKER_PID_VARIABLE, os.getpid()))) != os.getpid():
    threading.Thread(target=_exit_with, args=(_pid,), name="baton-exit", daemon=True).start()
