"""How long the default `baton serve` takes to start, and what it uses while idle."""

import tempfile
import time
from pathlib import Path

from benchmarks.figures import argument_parser, save
from cluster.hardware import usable_cores
from tests.support.cluster import run_cluster

IDLE_S = 30


def main() -> None:
    output = argument_parser("embedded_cluster", __doc__).parse_args().output
    with tempfile.TemporaryDirectory() as name, run_cluster(Path(name), {}, wait=False) as cluster:
        started_s = time.monotonic()
        cluster.wait_until_ready()
        start_s = time.monotonic() - started_s
        processes = cluster.processes()

        def cpu_s() -> float:
            return sum(each.cpu_times().user + each.cpu_times().system for each in processes)

        before_s = cpu_s()
        time.sleep(IDLE_S)
        figures = {
            "cores": usable_cores(),
            "start_s": round(start_s, 1),
            "idle_cores": round((cpu_s() - before_s) / IDLE_S, 2),
            "memory_gib": round(sum(p.memory_full_info().pss for p in processes) / 2**30, 1),
        }
    save(figures, output)


if __name__ == "__main__":
    main()
