"""One prompt to replay."""

from dataclasses import dataclass, field

from router.generation.options import Json


@dataclass(frozen=True)
class Prompt:
    # Where its user can find it: a file's line, or a name.
    name: str
    # For a chat, what a model without a chat template gets instead; empty if nothing may.
    text: str = ""
    # As OpenAI's API takes them.
    messages: list[Json] = field(default_factory=list)
    tools: list[Json] | None = None
    # Whether its start may be cut off to fit the context.
    may_be_cut: bool = False
