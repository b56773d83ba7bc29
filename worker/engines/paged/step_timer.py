"""Times a runner's steps: to fit their costs, and to tell a slow step from one that never ends."""

import math
from collections.abc import Callable, Sequence

from protocol.block_keys import blocks_for
from worker.engines.paged.runner import Chunk, Runner, RunnerInfo, StepWork
from worker.engines.paged.shared_prefixes import PrefixSharing
from worker.engines.stall import stall_limit_s
from worker.engines.step_cost_meter import StepCostMeter

# A probe this long is more work than overhead. It is all that a CPU is asked for.
_LONG_PROBE_S = 0.03
_FIRST_PROBE_TOKENS = 16


class StepTimer:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.meter = StepCostMeter()
        # Of the step that began last, or 0 while there is no work.
        self.unread_tokens = 0
        self._sharing: PrefixSharing | None = None
        self._clock = clock
        self._began_s = 0.0
        self._stalled_from_s = math.inf

    @property
    def stalled_s(self) -> float:
        """For how long the running step has been overdue."""
        return max(0, self._clock() - self._stalled_from_s)

    async def calibrate(
        self,
        runner: Runner,
        model: RunnerInfo,
        block_tokens: int,
        most_tokens: int,
        most_streams: int,
    ) -> None:
        """Measures costs, so that no request is placed by a guess. Nothing may be cached yet."""
        self.meter = StepCostMeter(model.expert_fraction)
        self._sharing = model.prefix_sharing
        # Tokens that were all alike would touch the same few experts.
        distinct_ids = model.vocab_size if model.expert_fraction else 1

        async def probe(tokens: int, sequences: int = 1) -> tuple[StepWork, float]:
            ids = [each % distinct_ids for each in range(sequences + tokens)]
            blocks = [0] * blocks_for(tokens, block_tokens)
            chunks = [Chunk(ids[n : n + tokens], 0, blocks, None) for n in range(sequences)]
            began_s = self._clock()
            await runner.run(chunks)
            return StepWork.of(chunks), self._clock() - began_s

        self._record(*min([await probe(1), await probe(1)]))
        if model.expert_fraction:
            # These touch about two thirds of the experts.
            streams = min(math.ceil(1 / model.expert_fraction), most_streams, most_tokens)
            self._record(*min([await probe(1, streams), await probe(1, streams)]))
        tokens = min(_FIRST_PROBE_TOKENS, most_tokens)
        work, seconds = await probe(tokens)
        while seconds < self.meter.decode_s(1) + _LONG_PROBE_S and tokens < most_tokens:
            tokens = min(4 * tokens, most_tokens)
            work, seconds = await probe(tokens)
        self._record(work, seconds)
        self.meter.forget_gaps()

    def work_of(self, chunks: Sequence[Chunk]) -> StepWork:
        return StepWork.of(chunks, self._sharing)

    def note_idle(self) -> None:
        self.meter.forget_gaps()
        self.unread_tokens = 0

    def begin(self, work: StepWork) -> float:
        """Returns how long it is expected to take."""
        expected_s = self.meter.decode_s(work.context_tokens, work.streams) + self.meter.prefill_s(
            work.prefill_tokens, work.attention, work.streams
        )
        self.unread_tokens = work.unread_tokens
        self._began_s = self._clock()
        self._stalled_from_s = self._began_s + stall_limit_s(expected_s)
        return expected_s

    def end(self, work: StepWork, steps: float = 1) -> float:
        """Returns how long it took. `steps` is how many plain ones it stood for."""
        self._stalled_from_s = math.inf
        seconds = self._clock() - self._began_s
        self._record(work, seconds / steps, steps)
        return seconds

    def _record(self, work: StepWork, seconds: float, steps: float = 1) -> None:
        meter = self.meter
        if work.prefill_tokens:
            added_s = seconds - meter.decode_s(work.context_tokens, work.streams)
            meter.record_prefill(work.prefill_tokens, work.attention, added_s, work.streams)
        else:
            meter.record_decode(work.context_tokens, seconds, steps, work.streams)
        if work.streams:
            meter.record_gap(work.context_tokens, seconds, steps)
        else:
            meter.forget_gaps()
