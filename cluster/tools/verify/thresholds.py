"""How far an endpoint may be from its reference."""

from dataclasses import dataclass

from cluster.tools.verify.tally import Figures


@dataclass(frozen=True)
class Thresholds:
    """Each is named as its flag is. Margins and distances are in nats."""

    near_tie: float
    min_agreement: float
    max_mean_distance: float
    max_distance: float
    max_perplexity_change: float
    max_mistokenized: int = 0

    def breaches(self, figures: Figures) -> list[str]:
        breaches = []
        if (agreement := figures.agreement_with_near_ties) < self.min_agreement:
            differing = round(figures.tokens * (1 - agreement))
            breaches.append(
                f"{differing:,} of {figures.tokens:,} tokens differ by more than a near-tie "
                f"(--min-agreement {self.min_agreement:g})"
            )
        for what, value, flag in (
            ("mean logprob distance", figures.mean_logprob_distance, "max_mean_distance"),
            ("largest logprob distance", figures.max_logprob_distance, "max_distance"),
            ("perplexity change", figures.perplexity_change, "max_perplexity_change"),
        ):
            # A fall in perplexity is as much a difference as a rise.
            if value is not None and abs(value) > (limit := getattr(self, flag)):
                breaches.append(f"the {what} is {value:.3g} ({flag_of(flag)} {limit:g})")
        return breaches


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
