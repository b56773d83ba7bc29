"""Runs a router or a worker of the released commit, until its standard input ends.

It is started with that commit's tree as its PYTHONPATH, so the imports below are that commit's own
test helpers. It writes one line of JSON when it is ready.

    released.py FOLDER prefill|decode
    released.py FOLDER router WORKER_ID=ADDRESS...
"""

import asyncio
import json
import os
import sys
from pathlib import Path
from unittest import mock

import protocol
from tests.support.stack import Stack
from tests.support.workers import start_worker, worker_spec


def spec_of(folder, role):
    return worker_spec(folder, role, "builtin", transfer={"transport": "nixl"})


def router_for(folder):
    """Enter it under `using`, which gives it workers that run already."""
    return Stack(spec_of(folder, "prefill"), spec_of(folder, "decode"), split="always")


def using(*workers):
    """Each is a pair of a worker's id and its address."""
    handles = [mock.AsyncMock(worker_id=name, address=address) for name, address in workers]
    return mock.patch("tests.support.stack.start_worker", side_effect=handles)


async def main(folder, role, *workers):
    # Native libraries may write to the standard output.
    announcements = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    if role == "router":
        with using(*(each.split("=") for each in workers)):
            facts = {"url": (await router_for(Path(folder)).__aenter__()).url}
    else:
        worker = await start_worker(spec_of(Path(folder), role))
        facts = {"worker": [worker.worker_id, worker.address]}
    print(json.dumps(facts | {"source": protocol.__file__}), file=announcements, flush=True)
    await asyncio.to_thread(sys.stdin.read)
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
