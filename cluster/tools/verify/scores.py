"""What a model says of a text. Tokens go by their spelling, as OpenAI's API gives no ids."""

import re
from dataclasses import dataclass, field

from router.text.vocabulary import INCOMPLETE

# The most that OpenAI's /v1/completions gives.
TOP_TOKENS = 5
# What that API gives for an impossible token.
LEAST_LOGPROB = -9999.0
_PART_OF_CHARACTER = re.compile(r"bytes:((?:\\x[0-9a-f]{2})+)")

# A prompt as both sides get it: token ids, unless neither side can tell them.
Context = list[int] | str


@dataclass(frozen=True, slots=True)
class Score:
    """One position of a text."""

    token: str
    logprob: float
    # What this model draws here at temperature 0.
    choice: str
    # Its likeliest tokens.
    top: dict[str, float]


@dataclass(frozen=True)
class Trace:
    """What verifying needs of a Baton router's `X-Baton-Trace`."""

    prefill_worker: str | None = None
    transferred_tokens: int = 0
    transport: str | None = None
    migrations: int = 0
    accepted_draft_tokens: int = 0


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int
    # Empty without log probabilities.
    scores: list[Score] = field(default_factory=list)
    trace: Trace | None = None


def bytes_of(token: str) -> bytes:
    part = _PART_OF_CHARACTER.fullmatch(token)
    return bytes.fromhex(part[1].replace("\\x", "")) if part else token.encode()


def is_same(token: str, other: str) -> bool:
    """Some servers spell any part of a character as U+FFFD."""
    return token == other or (
        INCOMPLETE in token + other
        and bytes_of(token).decode(errors="replace") == bytes_of(other).decode(errors="replace")
    )
