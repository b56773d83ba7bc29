"""`baton plan`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cluster.cli.options import (
    ConfigOption,
    HtmlOption,
    JsonOption,
    RequestsOption,
    TimeUnitOption,
    TraceOption,
    WorkloadOption,
    choose_loads,
    choose_traffic,
    positive_numbers,
)
from protocol.errors import SetupError

if TYPE_CHECKING:
    from cluster.tools.plan.data_sheets import DataSheet


_DEFAULT_GPUS = 8
# Such as L4, A10G, MI300X, RTX4090 and H100-PCIe.
_GPU_NAME = re.compile(r"[a-z]\d|[a-z]{1,3}\d{2,4}[\w-]*", re.IGNORECASE)


def plan(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL",
            help=(
                "A Hugging Face model ID, or a folder with the model's config.json. No weights "
                "are needed. Default: the configured model."
            ),
        ),
    ] = None,
    # An option takes one value, so those after the first in `--gpu H100 H200` arrive here.
    more_gpus: Annotated[list[str] | None, typer.Argument(metavar="GPU", hidden=True)] = None,
    gpu: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME...",
            help=(
                "Estimate step times from the data sheets of these GPUs, and choose each role's "
                "GPU and tensor parallel degree. A name is A100, L4, L40S, H100, H200, B200 or a "
                "YAML file that describes another GPU."
            ),
        ),
    ] = None,
    quantization: Annotated[
        str | None,
        typer.Option(
            "--quantization",
            "-q",
            metavar="FORMAT",
            help="With --gpu: estimate for weights in fp8. Default: the checkpoint's precision.",
        ),
    ] = None,
    kv_cache_dtype: Annotated[
        str | None,
        typer.Option(
            metavar="TYPE", help="With --gpu: estimate for a KV cache in fp8. Default: auto."
        ),
    ] = None,
    tensor_parallel_size: Annotated[
        int | None,
        typer.Option(
            "--tensor-parallel-size",
            "-tp",
            metavar="N",
            min=1,
            max=64,
            help="With --gpu: give every worker this many GPUs. Default: try 1, 2, 4 and 8.",
        ),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Set any key of the configuration, as in --set slo.tpot_ms=30. Repeatable.",
        ),
    ] = None,
    config_file: ConfigOption = None,
    trace: TraceOption = None,
    time_unit: TimeUnitOption = None,
    workload: WorkloadOption = None,
    rate: Annotated[
        str | None,
        typer.Option(
            metavar="RATE",
            help=(
                "The request rate, in requests/s. Default for a synthetic workload: search for "
                "the highest rate that meets the SLOs."
            ),
        ),
    ] = None,
    rate_scale: Annotated[
        str | None,
        typer.Option(
            metavar="FACTOR",
            help="Replay the trace at this multiple of its recorded rate. Default: 1.",
        ),
    ] = None,
    concurrency: Annotated[
        str | None,
        typer.Option(
            metavar="N", help="Keep this many requests in flight, instead of sending at a rate."
        ),
    ] = None,
    requests: RequestsOption = None,
    gpus: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=1024,
            help=(
                "Find the best way to divide this many GPUs between prefill and decode. Default: "
                "simulate the configured pools or, with --gpu and no pools, divide 8 GPUs."
            ),
        ),
    ] = None,
    profile: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME|FILE",
            help=(
                "The timing profile of a model on a GPU: a shipped profile's name, or a file "
                "from `baton profile`. Repeat it to compare GPUs. Default: the configured "
                "profiles."
            ),
        ),
    ] = None,
    price: Annotated[
        list[str] | None,
        typer.Option(
            metavar="USD",
            help=(
                "The price in US dollars per GPU-hour. Give one price, or one for each "
                "--profile or --gpu. Default: 3, or with --gpu an assumed price for each GPU."
            ),
        ),
    ] = None,
    link: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GB/S",
            help=(
                "Each worker's KV transfer bandwidth, in GB/s. Give several to compare them, "
                "such as 0.5,50. Default: 50."
            ),
        ),
    ] = None,
    cold_start: Annotated[
        int,
        typer.Option(
            metavar="S",
            min=0,
            max=86_400,
            help="The seconds that a new worker takes to become ready when a pool scales up.",
        ),
    ] = 90,
    model_rate: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=RATES",
            help=(
                "For a configuration with `models`: one model's requests/s in each phase, such "
                "as chat=20,2. Repeat it for each model."
            ),
        ),
    ] = None,
    phase: Annotated[
        int,
        typer.Option(
            metavar="S", min=1, max=86_400, help="The length of each phase of --model-rate."
        ),
    ] = 600,
    as_json: JsonOption = False,
    html: HtmlOption = None,
) -> None:
    """Predict latency, goodput and cost by simulation, and size the pools.

    The simulation runs Baton's own router and scheduler, and needs no GPU.

    The SLOs for TTFT and TPOT come from `slo` in the configuration file.
    """
    from cluster.config.flags import Flags
    from cluster.tools.plan import planner
    from cluster.tools.plan.advice import Prices
    from cluster.tools.plan.question import DEFAULT_LINK_GB_PER_S, Question
    from cluster.tools.plan.worker_choices import TENSOR_PARALLEL_DEGREES
    from cluster.tools.report.output import check_writable, show

    check_writable(html)
    one_each = ([value] if value else None for value in (rate, rate_scale, concurrency))
    loads = choose_loads(trace is not None, *one_each)
    if len(loads) > 1:
        raise SetupError("baton plan takes one rate or concurrency at a time")
    if requests and not loads:
        raise SetupError("--requests needs --rate, --concurrency or --trace")
    model, gpu_types = _model_and_gpus(model, more_gpus or [], gpu or [])
    if gpu_types and profile:
        raise SetupError("give either --gpu, which estimates step times, or --profile, not both")
    if not gpu_types and (quantization or kv_cache_dtype or tensor_parallel_size):
        raise SetupError(
            "--quantization, --kv-cache-dtype and --tensor-parallel-size need --gpu, because a "
            "profile is of one precision and one parallel degree"
        )
    config = Flags(
        keys={"model": model, "quantization": quantization},
        every_pool={"kv_dtype": kv_cache_dtype, "tensor_parallel": tensor_parallel_size},
        assignments=assignments or (),
    ).read(config_file)
    stated = _stated_keys(config_file, assignments or [])
    prices = positive_numbers("--price", price)
    question = Question(
        config=config,
        traffic=choose_traffic(trace, workload, requests, time_unit),
        load=loads[0] if loads else None,
        gpus=gpus or (_DEFAULT_GPUS if gpu_types and "pools" not in stated else None),
        profiles=profile or [],
        links_gb_per_s=positive_numbers("--link", link) or [DEFAULT_LINK_GB_PER_S],
        prices=Prices.of_gpus(gpu_types, prices)
        if gpu_types
        else Prices.given(profile or [], prices),
        cold_start_s=cold_start,
        gpu_types=gpu_types,
        degrees=[tensor_parallel_size] if tensor_parallel_size else TENSOR_PARALLEL_DEGREES,
        states_model=bool(model) or "model" in stated,
    )
    if gpu_types and not (question.names_model or config.models):
        raise SetupError("--gpu needs a model, as in: baton plan Qwen/Qwen3-32B --gpu H100")
    if question.config.models or model_rate:
        from cluster.tools.plan.several_models import plan_models

        report = plan_models(question, model_rate or [], phase)
    else:
        report = planner.plan(question)
    report.warnings[:0] = question.traffic.warnings
    show(report, as_json=as_json, html_file=html)


def _stated_keys(config_file: Path | None, assignments: list[str]) -> set[str]:
    """The top-level keys that the user gave, which may have their default values."""
    from cluster.config.file import read_yaml

    document = read_yaml(config_file) if config_file else None
    in_file = document if isinstance(document, dict) else {}
    return {*in_file, *(each.partition("=")[0].partition(".")[0] for each in assignments)}


def _model_and_gpus(
    model: str | None, more_gpus: list[str], gpus: list[str]
) -> tuple[str | None, list["DataSheet"]]:
    """Sorts out the words of `MODEL --gpu A B`, of `--gpu A B MODEL` and of `--gpu A B`."""
    from cluster.tools.plan.data_sheets import read_data_sheet

    def is_gpu(word: str) -> bool:
        is_sheet = Path(word).suffix in (".yaml", ".yml", ".json") and not is_config(word)
        # An unknown GPU must be refused as one, and not be looked for on the model hub.
        is_name = all(map(_GPU_NAME.fullmatch, word.split(",")))
        is_model = (Path(word) / "config.json").is_file()
        return bool(gpus) and not is_model and (is_name or is_sheet)

    def is_config(word: str) -> bool:
        return Path(word).name == "config.json"

    words = [model, *more_gpus] if model else []
    if model := next((word for word in words if not is_gpu(word)), None):
        words.remove(model)
    if words and not gpus:
        raise SetupError(f"baton plan takes one model, but was also given {words[0]!r}")
    names = [name for each in (*gpus, *words) for name in each.split(",")]
    sheets = {sheet.name: sheet for sheet in map(read_data_sheet, names)}
    if model and is_config(model) and Path(model).expanduser().is_file():
        model = str(Path(model).expanduser().absolute().parent)
    return model, list(sheets.values())
