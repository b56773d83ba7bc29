"""The library's rank processes, spawned as it spawns them. Without mpi4py there are none."""

import os
import sys
from importlib.util import find_spec


def initialise_mpi() -> None:
    """Importing the library does this, and MPI reads its variables then."""
    if find_spec("mpi4py"):
        from mpi4py import MPI  # noqa: F401


def spawn(count: int):
    """Returns their pool. If the spawn fails, it waits for ever, as the library does."""
    if not find_spec("mpi4py"):
        return None
    from mpi4py.futures import MPIPoolExecutor

    pool = MPIPoolExecutor(max_workers=count, path=sys.path)
    for started in [pool.submit(os.getpid) for _ in range(count)]:
        started.result()
    return pool
