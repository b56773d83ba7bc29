"""`baton serve`."""

from typing import Annotated

import typer

from cluster.commands.options import (
    ConfigOption,
)


def serve(
    model: Annotated[str | None, typer.Argument(help="A hub id or a folder.")] = None,
    config_file: ConfigOption = None,
    engine: Annotated[str | None, typer.Option(help="auto, trtllm, builtin or sim.")] = None,
    prefill: Annotated[int | None, typer.Option(help="How many prefill workers.")] = None,
    decode: Annotated[int | None, typer.Option(help="How many decode workers.")] = None,
    split: Annotated[str | None, typer.Option(help="auto, always or never.")] = None,
    host: Annotated[str | None, typer.Option(help="The address to listen on.")] = None,
    port: Annotated[int | None, typer.Option(help="The port to listen on.")] = None,
) -> None:
    """Start a cluster on this machine. Flags win over the file."""
    from cluster.config_file import override, read_config
    from cluster.embedded import launcher

    config = override(
        read_config(config_file),
        keys={"model": model, "engine": engine},
        router={"split": split, "host": host, "port": port},
        workers={"prefill": prefill, "decode": decode},
    )
    launcher.serve(config)
