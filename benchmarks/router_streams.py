"""Tokens a second through one router and through four, with 10,000 streams open on 64 workers.

The workers' step is shortened until they offer a little more than the routers can carry. A router
that is behind puts several tokens in one event, so the growth is that of events a second. Clients
reach the routers directly, with no HAProxy. It is sized for 16 cores.
"""

import argparse
import resource
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.bare_cluster import BLOCK_TOKENS, Child, serve_router, serve_workers, step_s
from benchmarks.figures import argument_parser, processor_name, save
from benchmarks.stream_clients import MAX_TOKENS, serve_clients
from cluster.hardware import usable_cores
from protocol.worker_pb2 import Sampling
from tests.support.simulated import undisturbed
from tests.support.word_model import save_weightless_model
from worker.engines.sim.words import word_tokens

# While streams open, their tokens are to take little of the routers' time.
_OPENING_STEP_S = 0.8
_FIRST_TOKENS_PER_S = 20_000
# For each round of seeking, the most that is offered over what was carried.
_MOST_RISES = (3, 3, 2, 1.25)
_SEEKING_S = 0.6
_OFFERED_SHARE = 1.15
# If more of what is offered is carried, the limit has not been found.
_CARRIED_SHARE = 0.96
_MOST_MEASUREMENTS = 3
_KV_TOKENS = 1 << 19
_SPARE_FILES = 1000

Figures = dict[str, Any]


class Meter:
    """Each reading is of the time since the one before."""

    def __init__(self, clients: list[Child], routers: list[Child], workers: list[Child]) -> None:
        self._clients = clients
        self._groups = {"routers": routers, "workers": workers, "clients": clients}
        self._last = self._totals()

    def read_after(self, wait_s: float) -> Figures:
        time.sleep(wait_s)
        (then_s, old_counts, old_cpu), self._last = self._last, self._totals()
        now_s, counts, cpu = self._last
        pairs = list(zip(old_counts, counts, strict=True))
        cores = {
            name: [
                (b - a) / (now_s - then_s) for a, b in zip(old_cpu[name], cpu[name], strict=True)
            ]
            for name in cpu
        }
        return {
            "streams_heard_from": sum(each.streams_heard_from for each in counts),
            "streams_broken": sum(each.streams_broken for each in counts),
            "tokens_per_s": round(sum((b.tokens - a.tokens) / (b.at_s - a.at_s) for a, b in pairs)),
            "events_per_s": round(sum((b.events - a.events) / (b.at_s - a.at_s) for a, b in pairs)),
            "cores_used": {name: round(sum(cores[name]), 2) for name in self._groups},
            # Whichever is near 1 is the limit.
            "busiest_loop": {name: round(max(cores[f"{name}' loops"]), 2) for name in self._groups},
        }

    def _totals(self) -> tuple[float, list[Any], dict[str, list[float]]]:
        for client in self._clients:
            client.tell("count")
        now_s, cpu = time.monotonic(), {}
        for name, children in self._groups.items():
            processes = [psutil.Process(each.pid) for each in children]
            cpu[name] = [sum(each.cpu_times()[:2]) for each in processes]
            cpu[f"{name}' loops"] = list(map(_main_thread_cpu_s, processes))
        return now_s, [client.hear() for client in self._clients], cpu


def _main_thread_cpu_s(process: psutil.Process) -> float:
    return next(t.user_time + t.system_time for t in process.threads() if t.id == process.pid)


def shares(total: int, count: int) -> list[int]:
    return [len(range(at, total, count)) for at in range(count)]


def saturate(meter: Meter, streams: int, measured_s: float) -> Figures:
    best_per_s = 1

    def offer_more(seen: Figures, most_rise: float) -> None:
        nonlocal best_per_s
        best_per_s = max(best_per_s, seen["events_per_s"])
        rise = min(most_rise, _OFFERED_SHARE / max(seen["busiest_loop"]["routers"], 0.01))
        step_s.value = min(_OPENING_STEP_S, streams / (rise * best_per_s))

    for most_rise in _MOST_RISES:
        offer_more(meter.read_after(max(_SEEKING_S, step_s.value)), most_rise)
    for _ in range(_MOST_MEASUREMENTS):
        seen, offered_per_s = meter.read_after(measured_s), streams / step_s.value
        is_saturated = seen["events_per_s"] < _CARRIED_SHARE * offered_per_s
        seen |= {"offered_tokens_per_s": round(offered_per_s), "is_saturated": is_saturated}
        if is_saturated:
            break
        offer_more(seen, _MOST_RISES[-2])
    return seen


def measure(model: Path, router_count: int, sizes: argparse.Namespace) -> Figures:
    with ExitStack() as stack:

        def start(*arguments: Any) -> Child:
            child = Child(*arguments)
            stack.callback(child.kill)
            return child

        # A worker times a few steps as it starts.
        step_s.value = 0.005
        counts = shares(sizes.workers, sizes.worker_processes)
        workers = [start(serve_workers, model, count, _KV_TOKENS) for count in counts]
        addresses = [address for each in workers for address in each.hear()]
        routers = [start(serve_router, model, addresses) for _ in range(router_count)]
        ports = [each.hear() for each in routers]
        step_s.value, began_s = _OPENING_STEP_S, time.monotonic()
        counts = shares(sizes.streams, sizes.client_processes)
        clients = [start(serve_clients, ports, count, at) for at, count in enumerate(counts)]
        for client in clients:
            client.hear()
        opening_s = time.monotonic() - began_s
        step_s.value = sizes.streams / (_FIRST_TOKENS_PER_S * router_count)
        time.sleep(_OPENING_STEP_S)
        figures = saturate(Meter(clients, routers, workers), sizes.streams, sizes.seconds)
        memory_bytes = max(psutil.Process(each.pid).memory_info().rss for each in routers)
        for client in clients:
            client.tell("texts")
        sample = [each for client in clients for each in client.hear()]
    return figures | {
        "opening_s": round(opening_s, 1),
        "router_memory_mib": memory_bytes >> 20,
        "streams_checked": len(sample),
        "streams_wrong": count_wrong(model, sample),
    }


def count_wrong(model: Path, sample: list[tuple[list[int], list[int]]]) -> int:
    words = word_tokens(model)
    return sum(
        tokens != undisturbed(prompt, Sampling(max_tokens=len(tokens)), words, BLOCK_TOKENS)
        for prompt, tokens in sample
    )


def allow_open_files(count: int) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Root may raise the hard limit too.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(count, most),) * 2)
        return
    raise SystemExit(f"a router needs {count} open files, and the limit is {most}")


def main() -> None:
    parser = argument_parser("router_streams", __doc__)
    parser.add_argument("--streams", type=int, default=10_000)
    parser.add_argument("--routers", type=int, default=4, help="to compare with one")
    parser.add_argument("--workers", type=int, default=64)
    parser.add_argument("--worker-processes", type=int, default=8)
    parser.add_argument("--client-processes", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=3, help="that each measurement takes")
    sizes, began_s = parser.parse_args(), time.monotonic()
    allow_open_files(sizes.streams + _SPARE_FILES)
    figures: Figures = {"processor": processor_name(), "cores": usable_cores()}
    figures |= {"streams": sizes.streams, "workers": sizes.workers, "by_routers": {}}
    with tempfile.TemporaryDirectory() as name:
        model = save_weightless_model(Path(name), max_position_embeddings=2 * MAX_TOKENS)
        for count in (1, sizes.routers):
            figures["by_routers"][count] = measure(model, count, sizes)
            print(f"{count} router(s): {figures['by_routers'][count]}", flush=True)
    one, many = (figures["by_routers"][count]["events_per_s"] for count in (1, sizes.routers))
    figures |= {"growth": round(many / one, 2), "wall_s": round(time.monotonic() - began_s, 1)}
    save(figures, sizes.output)


if __name__ == "__main__":
    main()
