"""The errors for a model that the engine cannot run. Each names the engines to try instead."""

from protocol.errors import SetupError
from worker.engines.external.definition import ExternalDefinition
from worker.engines.registry import engine_names


def unsupported(what: str, supported: str) -> SetupError:
    others = engine_names(lambda each: isinstance(each, ExternalDefinition))
    installs = " or ".join(f"`pip install 'baton-serve[{each}]'`" for each in others.split(" or "))
    return SetupError(
        f"the builtin engine cannot run {what}; it supports {supported}. "
        f"On a GPU, engine: {others} runs every model that its library supports; "
        f"install one with {installs}"
    )
