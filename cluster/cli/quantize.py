"""`baton quantize`."""

import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from cluster.cli.options import JsonOption
from cluster.cli.verify import threshold_option
from cluster.console import complain
from protocol.errors import SetupError

_FAILED = 1
# The same exit status as for a usage error.
_COULD_NOT_RUN = 2


class WeightFormat(StrEnum):
    fp8 = "fp8"
    nvfp4 = "nvfp4"
    int4_awq = "int4_awq"


class KvFormat(StrEnum):
    fp8 = "fp8"
    nvfp4 = "nvfp4"


def quantize(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hugging Face model id or a local folder.")
    ],
    weight_format: Annotated[
        WeightFormat,
        typer.Option(
            "--format", metavar="FORMAT", help="The format of the weights: fp8, nvfp4 or int4_awq."
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FOLDER", help="The folder to write.")
    ],
    prompts: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help=(
                "A text or JSONL file of prompts, as for baton verify. A quarter are held out to "
                "measure on. Default: a small built-in set."
            ),
        ),
    ] = None,
    kv_cache_dtype: Annotated[
        KvFormat | None,
        typer.Option(
            metavar="DTYPE",
            help="Also calibrate scales for a KV cache in fp8 or nvfp4. Default: no scales.",
        ),
    ] = None,
    sign: Annotated[
        Path | None,
        typer.Option(
            metavar="KEY",
            help="Sign the folder with this elliptic-curve private key. Default: no signature.",
        ),
    ] = None,
    revision: Annotated[
        str | None,
        typer.Option(
            metavar="REV", help="The model's revision on the Hugging Face Hub. Default: the latest."
        ),
    ] = None,
    calibration_prompts: Annotated[
        int, typer.Option(metavar="N", min=1, help="The most prompts to calibrate on.")
    ] = 512,
    max_prompt_tokens: Annotated[
        int, typer.Option(metavar="N", min=2, help="Use only this many tokens of a longer prompt.")
    ] = 2048,
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Replace FOLDER, once the new checkpoint has passed."),
    ] = False,
    as_json: JsonOption = False,
    min_agreement: Annotated[
        float | None,
        threshold_option(
            "F",
            "The fraction of tokens that must match the original's or be near-ties. Default: "
            "0.97 for FP8, and 0.9 for a 4-bit format.",
            1,
        ),
    ] = None,
    max_perplexity_change: Annotated[
        float | None,
        threshold_option(
            "F",
            "The limit on the relative change in perplexity; 0.01 is 1%. Default: 0.03 for FP8, "
            "and 0.1 for a 4-bit format.",
        ),
    ] = None,
) -> None:
    """Quantise a model with NVIDIA's Model Optimizer, measure its accuracy, and sign it.

    Exits with 1 if a threshold is exceeded, and with 2 if it could not quantise.

    The password of an encrypted KEY is read from BATON_SIGNING_PASSWORD.
    """
    from cluster.tools.quantize.output import show
    from cluster.tools.quantize.quantization import Quantization

    thresholds = {"min_agreement": min_agreement, "max_perplexity_change": max_perplexity_change}
    quantization = Quantization(
        model=model,
        revision=revision,
        format=weight_format,
        kv_cache_dtype=kv_cache_dtype,
        output=output,
        overwrite=overwrite,
        prompts=prompts,
        calibration_prompts=calibration_prompts,
        max_prompt_tokens=max_prompt_tokens,
        sign=sign,
        overrides={name: value for name, value in thresholds.items() if value is not None},
    )
    try:
        with _cleaning_up_on_signals():
            outcome = quantization.run()
    except (SetupError, OSError) as error:
        complain(error)
        raise typer.Exit(_COULD_NOT_RUN) from None
    except Exception:
        # Python would exit with 1, which here means that the model failed a threshold.
        traceback.print_exc()
        raise typer.Exit(_COULD_NOT_RUN) from None
    show(outcome, as_json=as_json)
    if not outcome.record.passed:
        raise typer.Exit(_FAILED)


@contextmanager
def _cleaning_up_on_signals() -> Iterator[None]:
    """SIGHUP comes when an SSH session drops, and stays ignored under `nohup`."""
    previous = {
        each: signal.signal(each, lambda number, _: sys.exit(128 + number))
        for each in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(each) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for each, handler in previous.items():
            signal.signal(each, handler)
