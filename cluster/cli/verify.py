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
# The same exit status as for a usage error.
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
    """No value exceeds NaN, so a threshold of NaN would pass every endpoint."""
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter("it must be a finite number")
    return value


def threshold_option(metavar: str, text: str, most: float | None = None) -> Any:
    return typer.Option(
        metavar=metavar, help=text, min=0, max=most, callback=_finite, rich_help_panel="Thresholds"
    )


def _of_reference(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Reference")


def verify(
    reference: Annotated[
        str | None,
        typer.Option(
            metavar="URL|MODEL",
            help=(
                "What to compare with: the URL of another OpenAI-compatible server, or a Hugging "
                "Face model id or folder to run in transformers. To compare two models of one "
                "cluster, give only --reference-model."
            ),
        ),
    ] = None,
    url: Annotated[
        str, typer.Option(metavar="URL", help="The URL of the endpoint to check.")
    ] = "http://127.0.0.1:8000",
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help=(
                "The model or LoRA adapter to request. Default: the first in the endpoint's "
                "/v1/models."
            ),
        ),
    ] = None,
    prompts: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A text or JSONL file of prompts. Default: a built-in set."
        ),
    ] = None,
    max_tokens: Annotated[
        int,
        typer.Option(
            metavar="N", min=2, max=65_536, help="The number of tokens to generate for each prompt."
        ),
    ] = 64,
    concurrency: Annotated[
        int,
        typer.Option(metavar="N", min=1, max=256, help="The number of requests to keep in flight."),
    ] = 8,
    text_only: Annotated[
        bool,
        typer.Option(
            "--text-only",
            help="Compare only the generated text, and request no logprobs from the endpoint.",
        ),
    ] = False,
    as_json: JsonOption = False,
    reference_model: Annotated[
        str | None,
        _of_reference(
            "NAME",
            "The model to compare with, at the reference URL or else at --url. Default for a "
            "reference URL: --model if that server lists it, or else its first model.",
        ),
    ] = None,
    reference_revision: Annotated[
        str | None,
        _of_reference(
            "REV",
            "For transformers, the model's revision on the Hugging Face Hub. Default: the latest.",
        ),
    ] = None,
    reference_adapter: Annotated[
        str | None,
        _of_reference("ADAPTER", "For transformers, a PEFT adapter to apply. Default: none."),
    ] = None,
    reference_dtype: Annotated[
        Dtype | None,
        _of_reference(
            "DTYPE", "For transformers, the dtype: float32, bfloat16 or float16. Default: float32."
        ),
    ] = None,
    reference_device: Annotated[
        str | None,
        _of_reference("DEVICE", "For transformers, the torch device, such as cuda. Default: cpu."),
    ] = None,
    tolerance: Annotated[
        Tolerance,
        typer.Option(
            metavar="PRESET",
            help=(
                "The preset for the thresholds below, by the endpoint's precision: exact "
                "(for float32), bf16 or fp8."
            ),
            rich_help_panel="Thresholds",
        ),
    ] = Tolerance.exact,
    near_tie: Annotated[
        float | None,
        threshold_option(
            "NATS",
            "A different token is a near-tie if the reference prefers its own by at most this "
            "many nats. Default: set by --tolerance.",
        ),
    ] = None,
    min_agreement: Annotated[
        float | None,
        threshold_option(
            "F",
            "The fraction of tokens that must match the reference or be near-ties. Default: set "
            "by --tolerance.",
            1,
        ),
    ] = None,
    max_mean_distance: Annotated[
        float | None,
        threshold_option(
            "NATS",
            "The limit on the mean logprob difference, in nats. Default: set by --tolerance.",
        ),
    ] = None,
    max_distance: Annotated[
        float | None,
        threshold_option(
            "NATS",
            "The limit on the logprob difference at any one token, in nats. Default: set by "
            "--tolerance.",
        ),
    ] = None,
    max_perplexity_change: Annotated[
        float | None,
        threshold_option(
            "F",
            "The limit on the relative change in perplexity, up or down; 0.01 is 1%. Default: set "
            "by --tolerance.",
        ),
    ] = None,
    max_mistokenized: Annotated[
        int | None,
        threshold_option(
            "N", "How many prompts the two sides may tokenise differently. Default: 0."
        ),
    ] = None,
    min_hand_offs: Annotated[
        int,
        threshold_option(
            "N", "How many replies must have had their KV cache transferred from a prefill worker."
        ),
    ] = 0,
) -> None:
    """Check that an endpoint's greedy tokens and logprobs match a reference.

    Exits with 1 if a threshold is exceeded, and with 2 if it could not compare.

    API keys: OPENAI_API_KEY (endpoint) and BATON_REFERENCE_API_KEY (reference).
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
        if reference is None and reference_model is None:
            raise SetupError(
                "give --reference, or --reference-model to compare with another model at --url"
            )
        verification = Verification(
            url,
            model,
            ReferenceSettings(
                url if reference is None else reference,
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
        # A bug in Baton. Python would exit with 1, which here means that the endpoint failed.
        traceback.print_exc()
        raise typer.Exit(_COULD_NOT_COMPARE) from None
    show(findings, as_json=as_json)
    if not findings.passed:
        raise typer.Exit(_FAILED)
