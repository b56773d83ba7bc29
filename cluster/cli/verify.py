"""`baton verify`."""

import math
import traceback
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from cluster.cli.options import JsonOption
from cluster.console import complain
from protocol.errors import SetupError

_FAILED = 1
# As for a flag that is misspelt.
_COULD_NOT_COMPARE = 2


class Tolerance(StrEnum):
    exact = "exact"
    bf16 = "bf16"
    fp8 = "fp8"


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def _finite(value: float | None) -> float | None:
    """Nothing is above NaN, so it would pass any endpoint."""
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter("it must be a finite number")
    return value


def _threshold(text: str, most: float | None = None) -> Any:
    return typer.Option(help=text, min=0, max=most, callback=_finite, rich_help_panel="Thresholds")


def _of_reference(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="The reference")


def verify(
    reference: Annotated[
        str,
        typer.Option(metavar="URL|MODEL", help="Another endpoint, or a model for transformers."),
    ],
    url: Annotated[str, typer.Option(help="The endpoint to check.")] = "http://127.0.0.1:8000",
    model: Annotated[
        str | None, typer.Option(help="A model or adapter. Default: the first that it lists.")
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Text or JSONL. Default: a built-in set.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=2, max=65_536, help="Of each reply.")] = 64,
    concurrency: Annotated[int, typer.Option(min=1, max=256, help="Requests at a time.")] = 8,
    text_only: Annotated[
        bool, typer.Option("--text-only", help="Ask the endpoint for no log probabilities.")
    ] = False,
    as_json: JsonOption = False,
    reference_model: Annotated[str | None, _of_reference("Its name at that URL.")] = None,
    reference_revision: Annotated[str | None, _of_reference("Its commit on the hub.")] = None,
    reference_adapter: Annotated[str | None, _of_reference("A PEFT adapter to apply.")] = None,
    reference_dtype: Annotated[Dtype | None, _of_reference("Default: float32.")] = None,
    reference_device: Annotated[str | None, _of_reference("Default: cpu.")] = None,
    tolerance: Annotated[
        Tolerance,
        typer.Option(help="Defaults for those below, by precision.", rich_help_panel="Thresholds"),
    ] = Tolerance.exact,
    near_tie: Annotated[float | None, _threshold("The margin, in nats, that is a tie.")] = None,
    min_agreement: Annotated[float | None, _threshold("With near-ties.", 1)] = None,
    max_mean_distance: Annotated[float | None, _threshold("Of logprobs, in nats.")] = None,
    max_distance: Annotated[float | None, _threshold("At any one token.")] = None,
    max_perplexity_change: Annotated[float | None, _threshold("0.01 is 1%, either way.")] = None,
    max_mistokenized: Annotated[int | None, _threshold("Prompts tokenised otherwise.")] = None,
    min_hand_offs: Annotated[int, _threshold("Replies whose KV must have moved.")] = 0,
) -> None:
    """Check an endpoint's output against a reference.

    Exits with 1 past a threshold, and with 2 if it could not compare.
    Keys come from OPENAI_API_KEY and BATON_REFERENCE_API_KEY.
    """
    import asyncio

    from cluster.tools.verify.builtin_prompts import builtin_prompts
    from cluster.tools.verify.output import clear_progress, printable, show
    from cluster.tools.verify.prompt_file import read_prompts
    from cluster.tools.verify.replay import ReplaySettings
    from cluster.tools.verify.verification import ReferenceSettings, Verification

    thresholds = {
        "near_tie": near_tie,
        "min_agreement": min_agreement,
        "max_mean_distance": max_mean_distance,
        "max_distance": max_distance,
        "max_perplexity_change": max_perplexity_change,
        "max_mistokenized": max_mistokenized,
    }
    try:
        verification = Verification(
            url,
            model,
            ReferenceSettings(
                reference,
                reference_model,
                reference_revision,
                reference_adapter,
                reference_dtype,
                reference_device,
            ),
            ReplaySettings(max_tokens, concurrency, text_only),
            tolerance,
            {name: value for name, value in thresholds.items() if value is not None},
            min_hand_offs,
        )
        chosen = read_prompts(prompts) if prompts else builtin_prompts()
        findings = asyncio.run(verification.run(chosen))
    except SetupError as error:
        clear_progress()
        complain(SetupError(printable(" ".join(str(error).split()))))
        raise typer.Exit(_COULD_NOT_COMPARE) from None
    except Exception:
        # A bug of ours. Python's own exit status would read as a verdict on the endpoint.
        traceback.print_exc()
        raise typer.Exit(_COULD_NOT_COMPARE) from None
    show(findings, as_json=as_json)
    if not findings.passed:
        raise typer.Exit(_FAILED)
