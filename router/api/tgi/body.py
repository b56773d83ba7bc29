"""TGI's request body, and the completion that means the same."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

from protocol.errors import RequestError
from router.generation.errors import unsupported
from router.generation.options import (
    MAX_STOP_STRINGS,
    Fraction,
    Json,
    Penalty,
    PositiveTokenCount,
    StopString,
    StructuredOutputs,
    TokenCount,
    TopCount,
)
from router.generation.request import CompletionRequest
from router.generation.sampling_defaults import decline_model_defaults


class TgiGrammar(Struct):
    type: Literal["json", "json_schema", "regex"]
    value: Json | str


class TgiParameters(Struct, frozen=True):
    max_new_tokens: PositiveTokenCount | None = None
    do_sample: bool | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_k: TokenCount | None = None
    top_p: Fraction | None = None
    seed: Annotated[int, Meta(ge=0)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] | None = None
    frequency_penalty: Penalty | None = None
    stop: Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    truncate: PositiveTokenCount | None = None
    grammar: TgiGrammar | None = None
    adapter_id: str | None = None
    return_full_text: bool | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    top_n_tokens: TopCount | None = None
    # Only the values that change nothing are taken.
    best_of: int | None = None
    typical_p: float | None = None
    watermark: bool | None = None

    @property
    def has_details(self) -> bool:
        return bool(self.details or self.decoder_input_details)


class TgiBody(Struct):
    inputs: Annotated[str, Meta(min_length=1)]
    parameters: TgiParameters | None = None
    # Only `POST /` reads it.
    stream: bool | None = None
    # TGI itself serves one model, and so has no such field.
    model: str | None = None


class _Completion(CompletionRequest, kw_only=True):
    default_max_tokens: ClassVar[int] = 1024


def as_completion(
    inputs: str, given: TgiParameters, *, stream: bool, has_logprobs: bool
) -> CompletionRequest:
    """`has_logprobs` says whether the engines can give log probabilities."""
    if given.best_of not in (None, 1):
        raise unsupported("best_of", " above 1")
    if given.typical_p not in (None, 1):
        raise unsupported("typical_p")
    if given.watermark:
        raise unsupported("watermark")
    if stream and given.decoder_input_details:
        raise unsupported("decoder_input_details", " when streaming")
    for name in ("top_n_tokens", "decoder_input_details"):
        if getattr(given, name) and not has_logprobs:
            raise unsupported(name, " by this engine, which gives no log probabilities")
    # TGI is greedy unless it is told to sample, or is given a parameter of sampling.
    is_sampled = given.do_sample or given.top_k or given.top_p not in (None, 1)
    temperature = given.temperature
    if temperature in (None, 1):
        temperature = 1 if is_sampled else 0
    is_scored = has_logprobs and (given.has_details or given.top_n_tokens)
    completion = _Completion(
        prompt=inputs,
        model=given.adapter_id,
        stream=stream,
        max_tokens=given.max_new_tokens,
        temperature=temperature,
        top_k=given.top_k,
        top_p=given.top_p,
        seed=given.seed,
        repetition_penalty=given.repetition_penalty,
        frequency_penalty=given.frequency_penalty,
        stop=given.stop,
        include_stop_str_in_output=True,
        truncate_prompt_tokens=given.truncate,
        structured_outputs=_structured_outputs(given.grammar) if given.grammar else None,
        logprobs=(given.top_n_tokens or 0) if is_scored else None,
        # This is how a completion asks for the prompt's log probabilities.
        echo=given.decoder_input_details,
    )
    decline_model_defaults(completion)
    return completion


def _structured_outputs(grammar: TgiGrammar) -> StructuredOutputs:
    value = grammar.value
    if grammar.type == "regex":
        if not isinstance(value, str):
            raise RequestError("grammar.value must be a string for a regex", param="grammar")
        return StructuredOutputs(regex=value)
    # With the type `json_schema`, the schema is wrapped as it is in OpenAI's API.
    if grammar.type == "json_schema" and isinstance(value, dict):
        schema = value.get("schema")
        value = schema if isinstance(schema, dict) else value
    return StructuredOutputs(json=value)
