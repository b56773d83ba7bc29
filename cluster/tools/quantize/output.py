"""Prints the result of a run."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from cluster.console import say
from cluster.tools.quantize.record import Record
from cluster.tools.verify.output import figure_table, printable


@dataclass(frozen=True)
class Outcome:
    record: Record
    folder: Path
    is_signed: bool


def show(outcome: Outcome, *, as_json: bool) -> None:
    if as_json:
        where = {"folder": str(outcome.folder), "signed": outcome.is_signed}
        say(json.dumps(where | asdict(outcome.record), indent=2))
    else:
        say("\n".join(map(printable, _lines(outcome))))


def _lines(outcome: Outcome) -> Iterator[str]:
    record = outcome.record
    source, recipe, prompts = record.source, record.recipe, record.prompts
    revision = f" at {source.revision}" if source.revision else ""
    kv_cache = f", with the KV cache in {recipe.kv_cache_dtype}" if recipe.kv_cache_dtype else ""
    yield f"Reference: {source.model}{revision}, in {recipe.dtype}"
    yield f"Format:    {recipe.format}{kv_cache}"
    yield (
        f"Prompts:   {prompts.calibration_prompts:,} to calibrate on "
        f"({prompts.calibration_tokens:,} tokens) and {prompts.held_out_prompts:,} held out, "
        f"from {prompts.file or 'the built-in set'}"
    )
    if prompts.cut_prompts:
        yield f"           {prompts.cut_prompts:,} cut to {recipe.max_prompt_tokens:,} tokens"
    yield ""
    yield from figure_table({"held out": record.accuracy})
    yield ""
    yield from (
        f"Note: {note}. Give more or longer prompts with --prompts." for note in record.notes
    )
    if record.passed:
        yield f"PASSED. Wrote {'and signed ' if outcome.is_signed else ''}{outcome.folder}"
    else:
        yield f"FAILED. The checkpoint is set aside, unsigned, in {outcome.folder}"
        yield from (f"  {failure}" for failure in record.failures)
