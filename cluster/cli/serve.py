"""`baton serve`."""

from functools import partial
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from cluster.cli.options import (
    ChatTemplateOption,
    ConfigOption,
)
from protocol.errors import SetupError
from worker.engines.registry import engine_choices


class ServeCommand(TyperCommand):
    """Takes underscores in a flag, as vLLM does, and names the key for a flag that Baton lacks."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.token_normalize_func = _with_hyphens
        own = {name for each in self.get_params(ctx) for name in each.opts}
        for flag in (each.partition("=")[0] for each in args if each.startswith("--")):
            if _with_hyphens(flag) not in own:
                from cluster.config.flags import assignments_for

                if assignments := assignments_for(flag):
                    ctx.fail(f"No such option: {flag}. Use {' or '.join(assignments)}.")
        return super().parse_args(ctx, args)


def _with_hyphens(flag: str) -> str:
    return flag.replace("_", "-")


def serve(
    model: Annotated[
        str | None,
        typer.Argument(
            help=(
                "A Hugging Face model id or a local folder. Default: "
                "HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        ),
    ] = None,
    config_file: ConfigOption = None,
    engine: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help=f"The inference engine: {', '.join(engine_choices())}. Default: auto.",
        ),
    ] = None,
    chat_template: ChatTemplateOption = None,
    served_model_name: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="The name that clients send. Repeat the flag to add aliases. Default: MODEL.",
        ),
    ] = None,
    revision: Annotated[
        str | None,
        typer.Option(
            metavar="REV", help="A branch, tag or commit on the hub. Default: the latest."
        ),
    ] = None,
    max_model_len: Annotated[
        str | None,
        typer.Option(
            metavar="N",
            help="The longest sequence in tokens, as in 8192 or 8K. Default: the model's limit.",
        ),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="TYPE", help="The model's type: bfloat16, float16 or float32. Default: auto."
        ),
    ] = None,
    quantization: Annotated[
        str | None,
        typer.Option(
            "--quantization",
            "-q",
            metavar="FORMAT",
            help="Quantise the weights as they load: fp8. Default: use the checkpoint as it is.",
        ),
    ] = None,
    kv_cache_dtype: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="The KV cache's type: fp8 or nvfp4. Default: auto."),
    ] = None,
    tensor_parallel_size: Annotated[
        int | None,
        typer.Option(
            "--tensor-parallel-size",
            "-tp",
            metavar="N",
            help="The number of GPUs that each worker spreads the model over. Default: 1.",
        ),
    ] = None,
    gpu_memory_utilization: Annotated[
        float | None,
        typer.Option(
            metavar="F",
            help=(
                "The fraction of its GPUs' memory, or of its share of a GPU, that each worker may "
                "fill. Default: the engine's own."
            ),
        ),
    ] = None,
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY",
            help="Require this key, which is an admin's. May be repeated. Default: no key.",
        ),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help=(
                "Set any key of the configuration file, as in --set slo.ttft_ms=500. The value is "
                "YAML. May be repeated."
            ),
        ),
    ] = None,
    prefill: Annotated[
        int | None, typer.Option(metavar="N", help="The number of prefill workers. Default: 1.")
    ] = None,
    decode: Annotated[
        int | None, typer.Option(metavar="N", help="The number of decode workers. Default: 1.")
    ] = None,
    split: Annotated[
        str | None,
        typer.Option(
            metavar="WHEN",
            help=(
                "When to disaggregate a request, running its prefill and decode on different "
                "workers: always, never, or auto to decide for each request. Default: auto."
            ),
        ),
    ] = None,
    host: Annotated[
        str | None,
        typer.Option(
            metavar="HOST", help="The address that the API listens on. Default: 127.0.0.1."
        ),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(metavar="PORT", help="The port that the API listens on. Default: 8000."),
    ] = None,
    address: Annotated[
        str | None,
        typer.Option(
            metavar="RAY",
            help=(
                "Deploy to a running Ray cluster, given as auto or HOST:PORT. Default: start a "
                "cluster on this machine."
            ),
        ),
    ] = None,
    wait: Annotated[
        int,
        typer.Option(
            metavar="S",
            min=0,
            help="With --address, the seconds to wait for the workers to become ready.",
        ),
    ] = 30,
    reload: Annotated[
        bool,
        typer.Option(
            "--reload", help="Keep watching the configuration file, and apply it when it is saved."
        ),
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print what would start or change, then exit.")
    ] = False,
    yes: Annotated[
        bool,
        typer.Option(
            "--yes",
            "-y",
            help="Do not ask before removing or replacing a model, or removing authentication.",
        ),
    ] = False,
) -> None:
    """Serve a model through an OpenAI-compatible API.

    Starts a cluster on this machine, or deploys to a Ray cluster with --address.

    Flags override the configuration file, which overrides the defaults below.
    """
    from cluster.config.flags import Flags, token_count
    from cluster.config.reloading import Reloader

    flags = Flags(
        keys={
            "model": model,
            "revision": revision,
            "engine": engine,
            "chat_template": chat_template,
            "max_context_tokens": token_count("--max-model-len", max_model_len),
            "dtype": dtype,
            "quantization": quantization,
        },
        router={"split": split, "host": host, "port": port},
        workers={"prefill": prefill, "decode": decode},
        every_pool={
            "kv_dtype": kv_cache_dtype,
            "tensor_parallel": tensor_parallel_size,
            "gpu_memory_utilization": gpu_memory_utilization,
        },
        served_names=served_model_name or (),
        api_keys=api_key or (),
        assignments=assignments or (),
    )
    if reload and config_file is None:
        raise SetupError("--reload needs a configuration file to watch: give one with -c FILE")
    reloader = Reloader(config_file, flags.read) if reload and config_file else None
    if address is None:
        config = flags.read(config_file)
        from cluster.embedded import launcher

        launcher.serve(config, dry_run=dry_run, reloader=reloader, yes=yes)
    else:
        from cluster.ray import remote

        read = partial(flags.read, config_file)
        remote.serve(read, address, wait, dry_run=dry_run, yes=yes, reloader=reloader)
