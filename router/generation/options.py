"""The sampling and output options of every request. They have the names that vLLM gives them.

Null means absent, and an unknown field is ignored.
"""

from collections.abc import Callable
from itertools import compress
from operator import attrgetter
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from router.generation.errors import unsupported
from router.generation.nvext import apply_nvext

MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_N = 128
MAX_LOGIT_BIASES = 4096

Json = dict[str, Any]
TokenCount = Annotated[int, Meta(ge=0, le=1 << 30)]
PositiveTokenCount = Annotated[int, Meta(ge=1, le=1 << 30)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TopCount = Annotated[int, Meta(ge=0, le=20)]
StopString = Annotated[str, Meta(max_length=MAX_STOP_CHARS)]
LogitBias = Annotated[
    dict[TokenCount, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=MAX_LOGIT_BIASES)
]
# The type of a field that would change the reply, and is read only in order to be refused.
Refused = Annotated[Any, Meta(description="Not supported.")]


class JsonSchema(Struct):
    schema: Json | None = None
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Struct):
    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: Refused = None
    structural_tag: Refused = None


class Options(Struct, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_N)] | None = None
    min_tokens: TokenCount | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    # Both 0 and -1 are in use for "all".
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Fraction | None = None
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    stop_token_ids: Annotated[list[TokenCount], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, le=1 << 30)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] | None = None
    logit_bias: LogitBias | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Meta(min_length=1)] | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] | None = None
    # As in vLLM, a larger number goes later.
    priority: Annotated[int, Meta(ge=-(1 << 30), le=1 << 30)] | None = None
    nvext: Json | None = None
    best_of: int | None = None
    use_beam_search: Refused = None
    guided_grammar: Refused = None
    bad_words: Refused = None
    allowed_token_ids: Refused = None
    logits_processors: Refused = None
    # A route that can write these in its reply gives them their real types.
    prompt_logprobs: Refused = None
    return_token_ids: Refused = None

    # Whether the prompt goes to the model with no chat template.
    has_raw_prompt: ClassVar[bool] = False
    # Filled in for each class on first use.
    _refused: ClassVar[dict[type, tuple[list[str], Callable[[Any], Any]]]] = {}

    def __post_init__(self) -> None:
        if (refused := self._refused.get(type(self))) is None:
            names = [f.name for f in msgspec.structs.fields(self) if f.type == Refused]
            refused = self._refused[type(self)] = names, attrgetter(*names)
        names, values_of = refused
        # Clients send these empty or false as a matter of course.
        if name := next(compress(names, values_of(self)), None):
            raise unsupported(name)
        # Here 0 is a request too: for the scores with no alternatives.
        if type(self.prompt_logprobs) is int and "prompt_logprobs" in names:
            raise unsupported("prompt_logprobs")
        if self.best_of not in (None, 1, self.n):
            raise unsupported("best_of", " unless it equals n")
        if self.nvext:
            apply_nvext(self, self.nvext, has_raw_prompt=self.has_raw_prompt)

    @property
    def stop_strings(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return [stop for stop in stops if stop]
