"""`baton inspect`."""

from pathlib import Path
from typing import Annotated

import typer

from cluster.cli.options import ChatTemplateOption, ConfigOption
from cluster.console import say


def inspect(
    model: Annotated[
        str | None,
        typer.Argument(
            help="A Hugging Face model id or a local folder. Default: the configuration's model."
        ),
    ] = None,
    request: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="The JSON body of a chat request, whose prompt is to be shown."
        ),
    ] = None,
    reply: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The raw text of a model's reply, to show as the message that a client would get.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
    config_file: ConfigOption = None,
    chat_template: ChatTemplateOption = None,
) -> None:
    """Show which engines can run a model, and how its prompts and replies are handled.

    Needs only the model's configuration and tokeniser files, and loads no weights.

    Exits with 1 if the API would refuse the request.
    """
    import dataclasses
    import json

    from cluster.config.file import override, read_config
    from cluster.tools.inspect.report import describe, inspect_model

    config = read_config(config_file)
    if config.models:
        config, model = config.one_model(model), None
    keys = {"model": model, "chat_template": chat_template}
    config = override(config, keys=keys, router={}, workers={})
    inspection = inspect_model(config, request, reply)
    say(json.dumps(dataclasses.asdict(inspection), indent=2) if as_json else describe(inspection))
