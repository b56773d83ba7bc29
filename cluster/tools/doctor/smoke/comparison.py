"""Whether a reply is the one that a single worker gave, but for rounding."""

from collections.abc import Sequence
from typing import Literal

from cluster.tools.doctor.smoke.client import CheckFailed, Client, Reply
from cluster.tools.verify.thresholds import TOLERANCES

# The widest preset of `baton verify`. KV that is lost or misplaced does far more than this.
NEAR_TIE_NATS = TOLERANCES["fp8"].near_tie

Verdict = Literal["same", "near-tie", "differs", "unscored"]


async def compare(client: Client, model: str, pairs: Sequence[tuple[Reply, Reply]]) -> str:
    """Takes each local reply with its counterpart, and says how they agree. Raises CheckFailed.

    Without log probabilities a near-tie cannot be told from a fault. But rounding changes few
    short replies and bad KV changes most, so it is then a failure if more than half differ.
    """
    verdicts = [await _verdict(client, model, *pair) for pair in pairs]
    unscored = verdicts.count("unscored")
    if "differs" in verdicts or 2 * unscored > len(pairs):
        local, other = pairs[verdicts.index("differs" if "differs" in verdicts else "unscored")]
        count = verdicts.count("differs") + unscored
        raise CheckFailed(
            f"{count} of {len(pairs)} replies differ from the local ones, "
            f"such as {other.text!r} for {local.text!r}"
        )
    words = f"{verdicts.count('same')} of {len(pairs)} replies equal the local ones"
    if near_ties := verdicts.count("near-tie"):
        words += f", and {near_ties} differed only after a near-tie"
    if unscored:
        words += f", and {unscored} differed, with no logprobs to show whether at a near-tie"
    return words


async def _verdict(client: Client, model: str, local: Reply, other: Reply) -> Verdict:
    if local.tokens == other.tokens:
        return "same"
    pairs = enumerate(zip(local.tokens, other.tokens, strict=False))
    position = next((at for at, (ours, theirs) in pairs if ours != theirs), None)
    if position is None:
        return "differs"
    if local.logprobs is None or position >= len(local.logprobs["top_logprobs"]):
        return "unscored"
    # The completions API names tokens by their text, whose leading space depends on the context.
    body = {"model": model, "tokens": [other.tokens[position]]}
    text = (await client.ask("/detokenize", body))["prompt"].strip()
    likeliest: dict[str, float] = local.logprobs["top_logprobs"][position]
    named = [logprob for each, logprob in likeliest.items() if each.strip() == text]
    # A token that is not listed is at most as likely as the last one that is.
    margin = local.logprobs["token_logprobs"][position] - max(
        named, default=min(likeliest.values())
    )
    return "near-tie" if margin <= NEAR_TIE_NATS else "differs"
