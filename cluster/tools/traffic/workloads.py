"""Synthetic workloads: requests of given lengths, and the conversations of agents."""

import math
import random
import re
from dataclasses import dataclass, replace
from itertools import accumulate, cycle
from statistics import fmean

from cluster.tools.traffic.request import Request, text_ids
from protocol.errors import SetupError

MAX_REQUESTS = 1_000_000
MAX_TOKENS = 1 << 24
SHARED_PREFIXES = 16
_AGENT_TURNS = range(2, 15)
_AGENT_SYSTEM_TOKENS = 4096
# The task, and then in each turn the last reply with the result of its tool call.
_AGENT_TURN_TOKENS = 1024
_AGENT_OUTPUT_TOKENS = 128
# A turn is due once a reply at 50 ms a token and a tool call could have ended.
_AGENT_REPLY_S = _AGENT_OUTPUT_TOKENS * 0.05
# A tool call's time is log-normal: most are quick, and one in a hundred takes over half a minute.
_TOOL_MEDIAN_S, _TOOL_SIGMA = 2, 1.2
_AGENT_MEAN_GAP_S = _AGENT_REPLY_S + _TOOL_MEDIAN_S * math.exp(_TOOL_SIGMA**2 / 2)


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    output_tokens: int
    # The length of each prompt's shared prefix, which is one of SHARED_PREFIXES documents.
    shared_tokens: int = 0

    def __str__(self) -> str:
        shared = f", {self.shared_tokens:,} of them shared" if self.shared_tokens else ""
        return f"{self.prompt_tokens:,} tokens in{shared}, {self.output_tokens:,} out"

    @property
    def own_tokens(self) -> int:
        """How much of a prompt no request that runs beside it has too."""
        return self.prompt_tokens - self.shared_tokens

    @property
    def ramp_up_s(self) -> float:
        """How many seconds' worth of its first requests are unlike the later ones."""
        return 0

    def reused_tokens(self, per_s: float) -> float:
        """What a cache must hold at this rate to have every shared prefix."""
        return SHARED_PREFIXES * self.shared_tokens

    def sample(self) -> list[Request]:
        """Requests that have each of its lengths about as often as the workload does."""
        return self.requests(1, per_s=1)

    def requests(self, count: int, per_s: float, counted: range | None = None) -> list[Request]:
        """Seeded Poisson arrivals, in the same pattern at every rate so that runs compare."""
        rng, ids = random.Random(0), text_ids()
        counted = counted or range(count)
        documents = [next(ids) for _ in range(SHARED_PREFIXES)]
        gaps = [rng.expovariate(1) for _ in range(count)]
        # Scale the gaps so that the counted requests arrive at exactly the requested rate.
        scale_s = len(counted) / sum(gaps[counted.start : counted.stop]) / per_s
        requests = []
        for index, at in enumerate(accumulate(gaps)):
            shared = (rng.choice(documents), self.shared_tokens)
            own = (next(ids), self.own_tokens)
            parts = tuple(part for part in (shared, own) if part[1])
            lengths = self.prompt_tokens, self.output_tokens
            requests.append(Request((at - gaps[0]) * scale_s, parts, *lengths, index in counted))
        return requests


@dataclass(frozen=True)
class AgentWorkload(Workload):
    """Conversations whose context grows with each turn. Its lengths are the means over all turns,
    and `shared_tokens` is what a turn has in common with earlier requests."""

    def __str__(self) -> str:
        return (
            f"agents' conversations of {_AGENT_TURNS[0]} to {_AGENT_TURNS[-1]} turns, with "
            f"{self.prompt_tokens:,} tokens in on average, and {self.output_tokens:,} out"
        )

    @property
    def own_tokens(self) -> int:
        return self.prompt_tokens - _AGENT_SYSTEM_TOKENS

    @property
    def ramp_up_s(self) -> float:
        return fmean(_AGENT_TURNS) * _AGENT_MEAN_GAP_S

    def reused_tokens(self, per_s: float) -> float:
        conversations = per_s * _AGENT_MEAN_GAP_S
        return SHARED_PREFIXES * _AGENT_SYSTEM_TOKENS + conversations * self.own_tokens

    def sample(self) -> list[Request]:
        return self.requests(sum(_AGENT_TURNS), per_s=1e-3)

    def requests(self, count: int, per_s: float, counted: range | None = None) -> list[Request]:
        """The rate of turns rises to `per_s` as the first conversations get under way."""
        rng, ids = random.Random(0), text_ids()
        systems = [next(ids) for _ in range(SHARED_PREFIXES)]
        # Every length comes equally often, and each conversation starts in an interval of its own.
        # The few hundred conversations of a run would otherwise miss the rate by several percent.
        lengths = cycle(rng.sample(_AGENT_TURNS, len(_AGENT_TURNS)))
        interval_s = fmean(_AGENT_TURNS) / per_s
        turns: list[Request] = []
        for number in range(count):
            at_s = (number + rng.random()) * interval_s
            parts: tuple[tuple[int, int], ...] = ((rng.choice(systems), _AGENT_SYSTEM_TOKENS),)
            for turn in range(1, next(lengths) + 1):
                parts += ((next(ids), _AGENT_TURN_TOKENS),)
                tokens = _AGENT_SYSTEM_TOKENS + turn * _AGENT_TURN_TOKENS
                turns.append(
                    Request(at_s, parts, tokens, self.output_tokens, conversation=number + 1)
                )
                at_s += _AGENT_REPLY_S + _TOOL_MEDIAN_S * rng.lognormvariate(0, _TOOL_SIGMA)
            # By now `count` turns are due before any later conversation starts.
            if len(turns) > 2 * count + per_s * self.ramp_up_s:
                break
        turns.sort(key=lambda each: each.at_s)
        counted = counted or range(count)
        return [
            replace(each, at_s=each.at_s - turns[0].at_s, is_counted=index in counted)
            for index, each in enumerate(turns[:count])
        ]


def _agent_workload() -> AgentWorkload:
    mean_turn = fmean(turn + 1 for turns in _AGENT_TURNS for turn in range(turns))
    prompt_tokens = _AGENT_SYSTEM_TOKENS + round(mean_turn * _AGENT_TURN_TOKENS)
    return AgentWorkload(prompt_tokens, _AGENT_OUTPUT_TOKENS, prompt_tokens - _AGENT_TURN_TOKENS)


AGENT = _agent_workload()
# Those whose requests are all alike.
WORKLOADS = {
    "chat": Workload(4096, 256),
    "rag": Workload(16_384, 512, shared_tokens=14_336),
    "long": Workload(32_768, 256),
    "short": Workload(512, 128),
}
NAMED_WORKLOADS = WORKLOADS | {"agent": AGENT}


def parse_workload(text: str) -> Workload:
    """A name, or lengths such as `1000/200`, `4k/256` or, with a shared prefix, `16k/512/14k`."""
    if workload := NAMED_WORKLOADS.get(text.strip().lower()):
        return workload
    fields = [re.fullmatch(r"\s*(\d{1,9})(k?)\s*", each, re.I) for each in text.split("/")]
    lengths = [int(each[1]) * (1024 if each[2] else 1) for each in fields if each]
    if len(lengths) != len(fields) or len(lengths) not in (2, 3):
        raise SetupError(
            f"the workload {text!r} is neither one of {', '.join(NAMED_WORKLOADS)}, "
            "nor lengths such as 4k/256 (in/out) or 16k/512/14k (in/out/shared)"
        )
    workload = Workload(*lengths)
    if not 0 < min(lengths[:2]) <= max(lengths) <= MAX_TOKENS:
        raise SetupError(f"a workload's lengths must be from 1 to {MAX_TOKENS:,} tokens")
    if workload.shared_tokens > workload.prompt_tokens:
        raise SetupError("a workload's shared prefix cannot be longer than its prompt")
    return workload
