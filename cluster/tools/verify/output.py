"""Prints findings. Whatever a prompt or a server wrote stays plain text."""

import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict

from cluster.console import say
from cluster.tools.verify.findings import Divergence, Findings, Paths
from cluster.tools.verify.tally import Figures

_EXAMPLES = 5
_QUOTED_CHARS = 40
_ROWS: dict[str, tuple[str, Callable[[float], str]]] = {
    "Tokens compared": ("tokens", "{:,}".format),
    "Token agreement": ("agreement", "{:.2%}".format),
    "  with near-ties": ("agreement_with_near_ties", "{:.2%}".format),
    "Logprob distance, mean": ("mean_logprob_distance", "{:.2g}".format),
    "  largest": ("max_logprob_distance", "{:.2g}".format),
    "Perplexity": ("perplexity", "{:.5g}".format),
    "  of the reference": ("reference_perplexity", "{:.5g}".format),
    "  change": (
        "perplexity_change",
        lambda change: f"{change:+.4%}" if change < 100 else f"x{change + 1:.2g}",
    ),
}


def show(findings: Findings, *, as_json: bool) -> None:
    clear_progress()
    if as_json:
        say(json.dumps(asdict(findings), indent=2))
    else:
        say("\n".join(map(printable, _lines(findings))))


def clear_progress() -> None:
    if sys.stderr.isatty():
        print("\x1b[K", end="", file=sys.stderr, flush=True)


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def _lines(findings: Findings) -> Iterator[str]:
    replies = findings.prompts - len(findings.mistokenized)
    yield f"Endpoint:  {findings.model} at {findings.url}"
    yield f"Reference: {findings.reference}"
    if findings.paths is not None:
        yield f"Path:      {_describe_paths(findings.paths, replies)}"
    yield ""
    yield from figure_table({"replies": findings.reply_tokens, "prompts": findings.prompt_tokens})
    yield ""
    yield from _divergences(findings.divergences, replies)
    for each in findings.mistokenized[:_EXAMPLES]:
        ids = ["missing" if i is None else i for i in (each.token_id, each.reference_token_id)]
        yield (
            f"{each.prompt}: prompt token {each.position} is {ids[0]} at the endpoint, but "
            f"{ids[1]} at the reference"
        )
    yield from (f"Not checked: {gap}" for gap in findings.gaps)
    yield from (f"Note: {note}" for note in findings.notes)
    if findings.passed:
        yield "PASSED, except for what was not checked" if findings.gaps else "PASSED"
    else:
        yield "FAILED"
        yield from (f"  {failure}" for failure in findings.failures)


def _describe_paths(paths: Paths, replies: int) -> str:
    parts = [f"{paths.hand_offs:,} of {replies:,} replies handed off"]
    if paths.hand_offs:
        parts.append(f"{paths.transferred_tokens:,} tokens of KV by {', '.join(paths.transports)}")
    if paths.migrations:
        parts.append(f"{paths.migrations:,} migrations")
    if paths.accepted_draft_tokens:
        parts.append(f"{paths.accepted_draft_tokens:,} draft tokens accepted")
    return "; ".join(parts)


def figure_table(columns: dict[str, Figures | None]) -> Iterator[str]:
    yield " " * 22 + "".join(f" {name:>12}" for name in columns)
    for label, (key, spell) in _ROWS.items():
        values = (getattr(figures, key) if figures else None for figures in columns.values())
        yield f"{label:22}" + "".join(f" {'-' if v is None else spell(v):>12}" for v in values)


def _divergences(divergences: list[Divergence], replies: int) -> Iterator[str]:
    if not divergences:
        if replies:
            yield f"First divergence: none in {replies:,} replies"
        return
    yield f"First divergence, in {len(divergences):,} of {replies:,} replies:"
    for each in sorted(divergences, key=lambda each: (each.near_tie, each.position))[:_EXAMPLES]:
        margin = "unknown" if each.margin is None else f"{each.margin:.2g}"
        after = f" after {each.after[-_QUOTED_CHARS:]!r}" if each.after else ""
        yield (
            f"  {each.prompt}, token {each.position}{after}: {each.token[:_QUOTED_CHARS]!r} for "
            f"the reference's {each.reference_token[:_QUOTED_CHARS]!r}, margin {margin}"
            + (" (a near-tie)" if each.near_tie else "")
        )
    if len(divergences) > _EXAMPLES:
        yield f"  and {len(divergences) - _EXAMPLES:,} more, which --json lists"
