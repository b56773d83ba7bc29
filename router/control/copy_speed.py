"""How long KV has lately taken to reach a pool's workers, for the choice of their roles."""

import math
from collections.abc import Sequence

from router.fleet.worker_view import WorkerView

# A link's first copy pays for connecting, so its time is spread over this many more tokens.
_UNTIMED_TOKENS = 32_768
# A pool with no prefill worker makes few copies, so one stall would keep it unsplit unless the
# measurement faded. It fades far more slowly than in `Links`, since a retry costs changes of role.
_HALF_LIFE_S = 300


class CopySpeed:
    def __init__(self) -> None:
        self._tokens = self._copy_s = self._at_s = 0.0
        # The tokens and seconds that each worker had reported at the last reading.
        self._totals: dict[str, tuple[float, float]] = {}

    def read_token_s(self, workers: Sequence[WorkerView], now_s: float) -> float:
        kept = math.exp2((self._at_s - now_s) / _HALF_LIFE_S)
        self._tokens, self._copy_s, self._at_s = self._tokens * kept, self._copy_s * kept, now_s
        earlier, self._totals = self._totals, {each.id: _totals(each) for each in workers}
        for worker_id, (tokens, copy_s) in self._totals.items():
            earlier_tokens, earlier_s = earlier.get(worker_id, (0, 0))
            self._tokens += tokens - earlier_tokens
            self._copy_s += copy_s - earlier_s
        return self._copy_s / (self._tokens + _UNTIMED_TOKENS)


def _totals(worker: WorkerView) -> tuple[float, float]:
    layout = worker.hello.layout
    token_bytes = max(1, layout.block_bytes / layout.block_tokens)
    return worker.report.received_bytes / token_bytes, worker.report.copy_s
