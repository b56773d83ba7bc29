"""Predicts what the traffic of a `role: auto` pool asks of each division of its workers."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from decode.role import MOST_STEP_SHARE, DecodeRole
from protocol.demand import Backlog, Capacity, Flow, PoolUsage, prompt_workers
from router.settings import Split

# With no TPOT objective, streams are allowed this many times the duration of an empty step.
_ASSUMED_TPOT_STEPS = 3


class _Limit(NamedTuple):
    """One thing that can fill decode workers. The first two are in seconds of work per second."""

    streams: float
    # What all the prompts would add if decode workers computed them.
    prompts: float
    # The share of a decode worker's time that these may take.
    share: float


@dataclass(frozen=True)
class RoleModel:
    """A prompt is cheaper on a decode worker, whose steps read the weights for its streams anyway.
    But a decode worker must leave enough time for the steps that keep its streams within the TPOT
    objective, whereas a prefill worker can compute all the time."""

    flow: Flow
    # Of a decode worker. A prefill worker's larger steps are hardly more efficient.
    capacity: Capacity
    split: Split
    tpot_ms: float | None

    def utilization(self, prefill: int, decode: int) -> float:
        """The traffic, as a share of the most that these workers could serve within the SLOs."""
        remote = self._prefill_workers(Backlog())
        is_all_remote = self.split == "always" and prefill > 0
        shares = [remote / prefill] if is_all_remote else []
        for streams, prompts, share in self._limits(has_prefill_workers=prefill > 0):
            shares.append(streams / (decode * share))
            if remote and not is_all_remote:
                # Placement gives decode workers the prompts that prefill workers have no time for.
                shares.append((streams + prompts) / (decode * share + prefill * prompts / remote))
        return max(shares)

    def usage(self, backlog: Backlog, target_utilization: float) -> PoolUsage:
        """The workers needed in the best division, so wrong roles never make a pool grow."""
        needed = self._prefill_workers(backlog) / target_utilization
        counts = {
            "never": [0],
            "always": [math.ceil(needed)],
            "auto": [0, math.floor(needed), math.ceil(needed)],
        }[self.split]
        usages = []
        for prefill in counts:
            local = max(0.0, 1 - prefill / needed) if needed else 0
            flow = self.flow._replace(
                prompt_tokens=local * self.flow.prompt_tokens, attention=local * self.flow.attention
            )
            left = backlog._replace(
                queued_tokens=local * backlog.queued_tokens,
                queued_attention=local * backlog.queued_attention,
            )
            workers, cause = DecodeRole().usage(flow, left, self.capacity, self.tpot_ms)
            if prefill:
                cause = f"{prefill} for prefill, and the rest for {cause}"
            usages.append(PoolUsage(prefill * target_utilization + workers, cause))
        return min(usages, key=lambda usage: usage.workers)

    def describe_traffic(self) -> str:
        return (
            f"{self.flow.prompt_tokens:,.0f} uncached prompt tokens/s "
            f"and {self.flow.output_tokens:,.0f} output tokens/s"
        )

    def _prefill_workers(self, backlog: Backlog) -> float:
        """A prefill worker is as fast as the slower of its GPU and its link."""
        copying = self.flow.prompt_tokens * self.capacity.copy_token_s
        return max(prompt_workers(self.flow, backlog, self.capacity), copying)

    def _limits(self, *, has_prefill_workers: bool) -> list[_Limit]:
        flow, capacity = self.flow, self.capacity
        reading = flow.context_tokens * capacity.context_token_s
        prompts = (
            flow.prompt_tokens * capacity.prefill_token_s + flow.attention * capacity.attention_s
        )
        busy = reading if has_prefill_workers else reading + prompts
        steps = capacity.fewest_steps(flow, busy, self.tpot_ms)
        step_share = steps.step_s * 1e3 / self.tpot_ms if self.tpot_ms else 1 / _ASSUMED_TPOT_STEPS
        return [
            # Each stream needs its next token in time.
            _Limit(reading, prompts, 1 - min(step_share, MOST_STEP_SHARE)),
            # The streams have to fit the KV cache and the batch.
            _Limit(reading + steps.per_s * steps.step_s, prompts, 1),
            # A step holds only so many prompt tokens.
            _Limit(reading, capacity.prompt_s(flow.prompt_tokens, flow.attention), 1),
        ]
