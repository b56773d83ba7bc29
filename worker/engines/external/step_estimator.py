"""Estimates a library's step costs from the times at which its tokens arrive."""

from collections.abc import Callable, Sequence
from typing import Protocol

from protocol.step_costs import attention_of
from protocol.worker_pb2 import WorkOrder
from worker.engines.step_cost_meter import StepCostMeter


class RunningOrder(Protocol):
    """What the estimator reads of an order that a library is serving."""

    order: WorkOrder
    # Whether its prompt's KV is still to come from another worker.
    awaits_kv: bool
    # How many tokens the library was given, and how many of those were not in its cache.
    given_tokens: int
    computed_prompt_tokens: int

    @property
    def started(self) -> bool:
        """Whether it has produced a token."""

    @property
    def length(self) -> int:
        """The tokens of its prompt and of its output so far."""


class StepEstimator:
    def __init__(self, clock: Callable[[], float], expert_fraction: float = 0) -> None:
        self.meter = StepCostMeter(expert_fraction)
        self._clock = clock
        # Runs whose prompt is being computed, or was until the output that is on its way.
        self._prefilling: set[RunningOrder] = set()
        # Since when prompts have been computed with none finished, less the streams' share.
        self._prefill_began_s = 0.0
        # None unless a stream was running after the last output.
        self._last_output_s: float | None = None

    def add(self, run: RunningOrder) -> None:
        if not run.awaits_kv:
            if not self._prefilling:
                self._prefill_began_s = self._clock()
            self._prefilling.add(run)

    def forget(self, run: RunningOrder) -> None:
        if not run.started:
            self._prefilling.discard(run)
        elif not run.order.prefill_only:
            self._last_output_s = None

    def note_output(self, runs: Sequence[RunningOrder]) -> None:
        """Call it once for each step that gave tokens, with the runs that go on."""
        now_s, meter = self._clock(), self.meter
        lengths = [run.length for run in runs if run.started]
        streams, context_tokens = len(lengths), sum(lengths)
        if self._last_output_s is not None:
            gap_s = now_s - self._last_output_s
            meter.record_gap(context_tokens, gap_s)
            if self._prefilling:
                self._prefill_began_s += min(gap_s, meter.decode_s(context_tokens, streams))
            else:
                meter.record_decode(context_tokens, gap_s, streams=streams)
        self._last_output_s = now_s if context_tokens else None
        finished = {run for run in self._prefilling if run.started}
        self._prefilling -= finished
        tokens = attention = 0
        for run in finished:
            computed = run.computed_prompt_tokens
            tokens += computed
            attention += attention_of(run.given_tokens - computed, computed)
        if tokens:
            seconds = now_s - self._prefill_began_s
            meter.record_prefill(tokens, attention, seconds, max(0, streams - len(finished)))
            self._prefill_began_s = now_s
