"""How far an endpoint may be from its reference."""

import math
from dataclasses import dataclass

from cluster.tools.verify.tally import MAX_EXPONENT, Figures

# With fewer tokens, chance alone can take a sound FP8 model past the `fp8` preset.
ENOUGH_TOKENS = 500
# In a smaller sample, a figure fails only if it is this many standard errors past its threshold.
_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class Thresholds:
    """Each is named as its flag is. Margins and distances are in nats."""

    near_tie: float
    min_agreement: float
    # None is no limit.
    max_mean_distance: float | None
    max_distance: float | None
    max_perplexity_change: float
    max_mistokenized: int = 0

    def breaches(self, figures: Figures) -> list[str]:
        breaches = []
        agreement = figures.agreement_with_near_ties
        if agreement < self.min_agreement - self._chance_disagreement(figures):
            differing = round(figures.tokens * (1 - agreement))
            breaches.append(
                f"{differing:,} of {figures.tokens:,} tokens differ by more than a near-tie "
                f"(--min-agreement {self.min_agreement:g})"
            )
        for what, value, flag in (
            ("mean logprob distance", figures.mean_logprob_distance, "max_mean_distance"),
            ("largest logprob distance", figures.max_logprob_distance, "max_distance"),
            ("perplexity change", self._judged_change(figures), "max_perplexity_change"),
        ):
            limit = getattr(self, flag)
            # A fall in perplexity is as much a difference as a rise.
            if value is not None and limit is not None and abs(value) > limit:
                breaches.append(f"the {what} is {value:.3g} ({flag_of(flag)} {limit:g})")
        return breaches

    def _chance_disagreement(self, figures: Figures) -> float:
        """It is 0 where every token must agree, since one that differs then proves a fault."""
        if figures.tokens >= ENOUGH_TOKENS:
            return 0
        variance = self.min_agreement * (1 - self.min_agreement) / figures.tokens
        return _STANDARD_ERRORS * math.sqrt(variance)

    def _judged_change(self, figures: Figures) -> float | None:
        """The change in perplexity, or None if chance may be what took it past its limit."""
        change, error = figures.perplexity_change, figures.standard_error
        if change is None or figures.tokens >= ENOUGH_TOKENS:
            return change
        if error is None:
            return None
        spread = math.exp(min(_STANDARD_ERRORS * error, MAX_EXPONENT))
        ratio, limit = 1 + change, self.max_perplexity_change
        return change if ratio / spread > 1 + limit or ratio * spread < 1 - limit else None


def small_sample_note(figures: Figures) -> str | None:
    if figures.tokens >= ENOUGH_TOKENS:
        return None
    return (
        f"the sample is too small to judge perplexity and token agreement ({figures.tokens:,} of "
        f"the {ENOUGH_TOKENS} tokens needed), so only a difference that chance cannot explain fails"
    )


# Those that mean nothing without log probabilities.
NEED_LOGPROBS = ("max_mean_distance", "max_distance", "max_perplexity_change")

# docs/verifying.md has the measurements that they rest on.
TOLERANCES = {
    "exact": Thresholds(1e-4, 1, 2e-4, 5e-3, 1e-4),
    "bf16": Thresholds(0.25, 0.99, 0.25, 2, 0.01),
    "fp8": Thresholds(0.5, 0.97, 1, 8, 0.03),
}


def flag_of(threshold: str) -> str:
    return "--" + threshold.replace("_", "-")
