"""Decides how many of a batch's requests are in flight, and how far apart they start. No I/O.

A low priority lets an interactive request pass the batch's waiting prompts, but not the batch's
running ones. So the window grows only until requests begin to queue, which is when the cluster is
full. LEDBAT does the same for background traffic on a network.
"""

import math

_FIRST_SIZE = 32
# Between starts, until a reply has shown how long a request takes.
_FIRST_GAP_S = 0.05
# The change for each reply. They balance when about one reply in six has queued.
_FAST_GROWTH, _SLOW_GROWTH, _SHRINKAGE = 1.0, 0.1, 0.5
# Each reply that queued slows the growth for this many others, so a stray one hardly matters.
_SLOW_REPLIES = 16
# After this many windows of replies with no queueing, there must be new room, so growth is fast.
_CLEAR_WINDOWS = 4
# Even on a worker with room, a request waits for the running step, and for its own tokenising.
_LEAST_QUEUE_S = 0.05
# With fewer of the batch's requests waiting than this, workers would often have nothing to start.
_LEAST_QUEUED_REQUESTS = 4
# Requests start a little faster than they end, so that the window and not the pacing is the limit.
_PACING_GAIN = 1.25
_LATENCY_WEIGHT = 0.1


class Window:
    def __init__(self, most_requests: int) -> None:
        self._most_requests = most_requests
        self._size = float(min(_FIRST_SIZE, most_requests))
        self._slow_replies = 0.0
        self._latency_s = 0.0
        self._halved_at_s = -math.inf

    @property
    def size(self) -> int:
        return int(self._size)

    @property
    def gap_s(self) -> float:
        """Between two starts. A burst of prompts would make one long step, which everyone waits
        for, and its replies would end together and cause the next burst."""
        return self._latency_s / self._size / _PACING_GAIN if self._latency_s else _FIRST_GAP_S

    def note_reply(
        self, latency_s: float, queue_s: float, prefill_s: float, in_flight: int
    ) -> None:
        weight = _LATENCY_WEIGHT if self._latency_s else 1
        self._latency_s += weight * (latency_s - self._latency_s)
        # The prefill takes at least one step, so this limit suits slow workers and fast ones.
        has_waited = queue_s > max(prefill_s, _LEAST_QUEUE_S)
        # Requests wait in the same proportion as time is spent waiting, by Little's law.
        if has_waited and self._size * queue_s > _LEAST_QUEUED_REQUESTS * latency_s:
            self._shrink_to(self._size - _SHRINKAGE, self._slow_replies + _SLOW_REPLIES)
        elif 2 * in_flight >= self._size:
            self._slow_replies = max(0, self._slow_replies - 1)
            growth = _SLOW_GROWTH if self._slow_replies else _FAST_GROWTH
            self._size = min(self._size + growth, self._most_requests)

    def note_refusal(self, sent_s: float, now_s: float) -> None:
        """Requests that were already in flight when the window was halved do not halve it again."""
        if sent_s > self._halved_at_s:
            self._halved_at_s = now_s
            self._shrink_to(self._size / 2, math.inf)

    def _shrink_to(self, size: float, slow_replies: float) -> None:
        self._size = max(1, size)
        self._slow_replies = min(slow_replies, _CLEAR_WINDOWS * max(self._size, _SLOW_REPLIES))
