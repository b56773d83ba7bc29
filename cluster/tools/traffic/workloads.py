"""Workloads that are described by their lengths, with Poisson arrivals."""

import random
import re
from dataclasses import dataclass
from itertools import accumulate

from cluster.tools.traffic.request import Request, text_ids
from protocol.errors import SetupError

MAX_REQUESTS = 1_000_000
MAX_TOKENS = 1 << 24
_SHARED_PREFIXES = 16


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    output_tokens: int
    # The length of each prompt's shared prefix, which is one of _SHARED_PREFIXES documents.
    shared_tokens: int = 0

    def __str__(self) -> str:
        shared = f", {self.shared_tokens:,} of them shared" if self.shared_tokens else ""
        return f"{self.prompt_tokens:,} tokens in{shared}, {self.output_tokens:,} out"

    def requests(self, count: int, per_s: float, counted: range | None = None) -> list[Request]:
        """Seeded, with the same arrival pattern at every rate, so that runs are comparable."""
        rng, ids = random.Random(0), text_ids()
        counted = counted or range(count)
        documents = [next(ids) for _ in range(_SHARED_PREFIXES)]
        gaps = [rng.expovariate(1) for _ in range(count)]
        # Scale the gaps so that the counted requests arrive at exactly the requested rate.
        scale_s = len(counted) / sum(gaps[counted.start : counted.stop]) / per_s
        requests = []
        for index, at in enumerate(accumulate(gaps)):
            shared = (rng.choice(documents), self.shared_tokens)
            own = (next(ids), self.prompt_tokens - self.shared_tokens)
            parts = tuple(part for part in (shared, own) if part[1])
            lengths = self.prompt_tokens, self.output_tokens
            requests.append(Request((at - gaps[0]) * scale_s, parts, *lengths, index in counted))
        return requests


WORKLOADS = {
    "chat": Workload(4096, 256),
    "rag": Workload(16_384, 512, shared_tokens=14_336),
    "long": Workload(32_768, 256),
    "short": Workload(512, 128),
}


def parse_workload(text: str) -> Workload:
    """A name, or lengths such as `1000/200`, `4k/256` or, with a shared prefix, `16k/512/14k`."""
    if text.strip().lower() in WORKLOADS:
        return WORKLOADS[text.strip().lower()]
    fields = [re.fullmatch(r"\s*(\d{1,9})(k?)\s*", each, re.I) for each in text.split("/")]
    lengths = [int(each[1]) * (1024 if each[2] else 1) for each in fields if each]
    if len(lengths) != len(fields) or len(lengths) not in (2, 3):
        raise SetupError(
            f"the workload {text!r} is neither one of {', '.join(WORKLOADS)}, "
            "nor lengths such as 4k/256 (in/out) or 16k/512/14k (in/out/shared)"
        )
    workload = Workload(*lengths)
    if not 0 < min(lengths[:2]) <= max(lengths) <= MAX_TOKENS:
        raise SetupError(f"a workload's lengths must be from 1 to {MAX_TOKENS:,} tokens")
    if workload.shared_tokens > workload.prompt_tokens:
        raise SetupError("a workload's shared prefix cannot be longer than its prompt")
    return workload
