"""What a run has found, and the verdict on it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from cluster.tools.verify.contexts import Mistokenized
from cluster.tools.verify.positions import Position
from cluster.tools.verify.scores import Trace, bytes_of
from cluster.tools.verify.tally import Figures
from cluster.tools.verify.thresholds import Thresholds, small_sample_note

_CONTEXT_TOKENS = 8


@dataclass(frozen=True)
class Divergence:
    """Where one reply first leaves the reference's."""

    prompt: str
    # In the reply, from 0.
    position: int
    # The reply's last few tokens before it.
    after: str
    token: str
    reference_token: str
    margin: float | None
    near_tie: bool

    @classmethod
    def first(cls, prompt: str, positions: list[Position], near_tie: float) -> Self | None:
        for at, each in enumerate(positions):
            if not each.agrees:
                before = positions[max(0, at - _CONTEXT_TOKENS) : at]
                after = b"".join(bytes_of(p.choice) for p in before).decode(errors="replace")
                tokens = each.choice, each.reference_choice
                return cls(prompt, at, after, *tokens, each.margin, each.is_near_tie(near_tie))
        return None


@dataclass(frozen=True)
class Paths:
    """How a Baton cluster served the replies."""

    # Replies whose KV came from a prefill worker.
    hand_offs: int
    transferred_tokens: int
    transports: list[str]
    migrations: int
    accepted_draft_tokens: int

    @classmethod
    def of(cls, traces: Sequence[Trace]) -> Self:
        moved = [each for each in traces if each.prefill_worker and each.transferred_tokens]
        return cls(
            len(moved),
            sum(each.transferred_tokens for each in moved),
            sorted({each.transport for each in moved if each.transport}),
            sum(each.migrations for each in traces),
            sum(each.accepted_draft_tokens for each in traces),
        )


@dataclass
class Findings:
    """Its fields are the keys of the JSON report."""

    url: str
    model: str
    reference: str
    prompts: int
    thresholds: Thresholds
    reply_tokens: Figures | None
    prompt_tokens: Figures | None
    # Both in the order of the prompts.
    divergences: list[Divergence]
    mistokenized: list[Mistokenized]
    # None for a server that does not tell.
    paths: Paths | None
    # What this run could not check.
    gaps: list[str]
    # The samples that are too small to judge.
    notes: list[str] = field(init=False)
    failures: list[str] = field(init=False)
    passed: bool = field(init=False)

    def __post_init__(self) -> None:
        parts = ("Replies", self.reply_tokens), ("Prompts", self.prompt_tokens)
        self.notes = [
            f"{part}: {note}"
            for part, figures in parts
            if figures is not None and (note := small_sample_note(figures))
        ]
        self.failures = [
            f"{part}: {breach}"
            for part, figures in parts
            if figures is not None
            for breach in self.thresholds.breaches(figures)
        ]
        if len(self.mistokenized) > (limit := self.thresholds.max_mistokenized):
            self.failures.append(
                f"{len(self.mistokenized):,} of {self.prompts:,} prompts are tokenised differently "
                f"(--max-mistokenized {limit})"
            )
        self.passed = not self.failures
