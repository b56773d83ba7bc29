"""A way to serve a request, and what is predicted of it."""

from dataclasses import dataclass

from router.fleet.worker_view import WorkerView


@dataclass(slots=True)
class Target:
    """One worker's part in a route."""

    worker: WorkerView
    cached_blocks: int
    # `cached_blocks`, and those after them that it can bring back from its host tier.
    held_blocks: int
    new_blocks: int
    # What it would have to compute.
    tokens: int = 0
    attention: int = 0
    # From where it would fetch the first `source_blocks`, less those that it has.
    kv_source: WorkerView | None = None
    source_blocks: int = 0
    source_is_computing: bool = False


@dataclass(slots=True)
class Route:
    # None if the decode worker computes the prompt itself.
    prefill: Target | None
    decode: Target
    # The predicted TTFT, in two parts: queueing behind other prompts, and its own prefill.
    wait_s: float
    own_s: float
    # Until the decode worker has room.
    room_wait_s: float
    # The seconds that it would add to all requests' latencies, its own included.
    cost_s: float
    # Whether it is predicted to miss each objective, where an idle cluster would meet it.
    misses_ttft: bool = False
    misses_tpot: bool = False
    # Whether its prefill would use up much of the TPOT objective of the worker's other streams.
    spoils_streams: bool = False
    # The shortest `wait_s` among the candidate routes with the same `room_wait_s`.
    least_wait_s: float = 0

    @property
    def hold_s(self) -> float:
        """How long to queue at the router. A remote prefill overlaps the wait for decode room."""
        return max(0, self.room_wait_s - (self.wait_s + self.own_s if self.prefill else 0))

    @property
    def is_late(self) -> bool:
        return self.misses_ttft or self.misses_tpot

    def rank(self) -> tuple[float, bool, bool, bool, float]:
        """Of routes that are all late, one that spares the running streams is the best, and then
        one that meets the TTFT objective.

        The cost cannot decide that. Near the TPOT objective it favours a remote prefill however
        long the queue, and every prompt in such a queue is late.
        """
        is_late = self.is_late
        spoils_streams = is_late and self.spoils_streams
        return self.room_wait_s, is_late, spoils_streams, self.misses_ttft, self.cost_s
