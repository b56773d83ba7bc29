"""Measures transfers, and tells the operator which transport is in use and how fast it is."""

from collections.abc import Callable
from dataclasses import dataclass

from protocol.logs import log
from protocol.worker_pb2 import Load

# UCX falls back to TCP without a word, and then moves about 0.5 GB/s between GPUs.
SLOW_GPU_GB_PER_S = 5.0
SLOW_HOST_GB_PER_S = 0.25
# A smaller transfer measures latency, not speed.
_LEAST_JUDGED_BYTES = 8 << 20
# Enough that one delayed transfer of that size raises no warning.
_WINDOW_BYTES = 64 << 20
_LOG_INTERVAL_S = 60


@dataclass
class Totals:
    transfers: int = 0
    bytes: int = 0
    seconds: float = 0

    def add(self, size_bytes: int, seconds: float) -> None:
        self.transfers += 1
        self.bytes += size_bytes
        self.seconds += seconds

    @property
    def gb_per_s(self) -> float:
        return self.bytes / max(self.seconds, 1e-9) / 1e9


class TransferMeter:
    def __init__(self, clock: Callable[[], float], slow_gb_per_s: float) -> None:
        self._clock = clock
        self._slow_gb_per_s = slow_gb_per_s
        self.totals: dict[str, Totals] = {}
        self._windows: dict[str, Totals] = {}
        self._is_slow: dict[str, bool] = {}
        self._next_log_s: dict[tuple[str, bool], float] = {}

    def record(self, transport: str, size_bytes: int, seconds: float) -> None:
        totals = self.totals.setdefault(transport, Totals())
        totals.add(size_bytes, seconds)
        if totals.transfers == 1:
            # It pays for connecting, so it is shown but not judged.
            log.info("first KV transfer over %s: %s", transport, _describe(totals))
            return
        if size_bytes < _LEAST_JUDGED_BYTES:
            return
        window = self._windows.setdefault(transport, Totals())
        window.add(size_bytes, seconds)
        if window.bytes >= _WINDOW_BYTES:
            self._judge(transport, self._windows.pop(transport))

    def add_to(self, load: Load) -> None:
        for transport, totals in self.totals.items():
            load.received_bytes += totals.bytes
            load.copy_s += totals.seconds
            load.transfers.add(
                transport=transport,
                received_bytes=totals.bytes,
                copy_s=totals.seconds,
                is_slow=self._is_slow.get(transport, False),
            )

    def _judge(self, transport: str, window: Totals) -> None:
        slow = self._is_slow[transport] = window.gb_per_s < self._slow_gb_per_s
        if self._clock() < self._next_log_s.get((transport, slow), float("-inf")):
            return
        self._next_log_s[transport, slow] = self._clock() + _LOG_INTERVAL_S
        if slow:
            log.warning(
                "KV transfers over %s are slow: %s, where %g GB/s or more is expected. "
                "Check the link between the workers, or set router.split: never.",
                *(transport, _describe(window), self._slow_gb_per_s),
            )
        else:
            log.info("KV transfers over %s: %s", transport, _describe(window))


def _describe(totals: Totals) -> str:
    return (
        f"{totals.bytes / 2**20:.1f} MiB in {totals.seconds * 1e3:.1f} ms "
        f"({totals.gb_per_s:.2f} GB/s)"
    )
