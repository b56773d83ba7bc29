"""Triton's generate extension, with the parameters of its TensorRT-LLM and vLLM backends."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from protocol.errors import RequestError
from router.api.triton.repository import VERSION
from router.generation.delta import Delta
from router.generation.errors import unsupported
from router.generation.generation import Generation
from router.generation.options import Json
from router.generation.request import CompletionRequest
from router.generation.sampling_defaults import decline_model_defaults
from router.http.reply_format import ReplyFormat, error_message, event
from router.text.bounded_json import JsonGauge, naming_the_field, parse_embedded

# Every response repeats the id, so a long one would be sent again with each token.
MAX_ID_CHARS = 1024
# The TensorRT-LLM backend's names for ours. The vLLM backend's are ours already.
_RENAMED = {
    "text_input": "prompt",
    "stop_words": "stop",
    "random_seed": "seed",
    "min_length": "min_tokens",
    "num_return_sequences": "n",
    "runtime_top_k": "top_k",
    "runtime_top_p": "top_p",
}
# They ask for an output other than one text, or for an input other than one.
_REFUSED = (
    "return_log_probs",
    "return_logprobs",
    "logprobs",
    "return_context_logits",
    "return_generation_logits",
    "embedding_bias_words",
    "image",
    "lora_task_id",
    "lora_weights",
)


class GenerateBody(Struct):
    """For the OpenAPI document. Any parameter may also stand beside `text_input`."""

    text_input: str
    # Each response repeats it.
    id: str | None = None
    parameters: Json | None = None
    sampling_parameters: Json | str | None = None


class _Extras(Struct):
    text_input: str
    exclude_input_in_output: bool | None = None
    end_id: int | None = None
    beam_width: int | None = None
    guided_decoding_guide_type: Literal["json", "json_schema", "regex"] | None = None
    guided_decoding_guide: str = ""


def triton_error(error: RequestError) -> Json:
    return {"error": error_message(error)}


def check_id(request_id: str) -> str:
    if len(request_id) > MAX_ID_CHARS:
        raise RequestError(f"the id has more than {MAX_ID_CHARS} characters", param="id")
    return request_id


def as_completion(body: Json, model: str, *, stream: bool) -> tuple[CompletionRequest, str]:
    """The request that means the same, and the text that goes before the reply."""
    given = _flattened(body)
    with naming_the_field():
        # Not strict: Triton's parameters often arrive as strings.
        extras = msgspec.convert(given, _Extras, strict=False)
    fields = {_RENAMED.get(key, key): value for key, value in given.items()}
    for name in _REFUSED:
        if fields.get(name):
            raise unsupported(name, " on this route")
    if extras.beam_width not in (None, 1):
        raise unsupported("beam_width", " above 1")
    if (kind := extras.guided_decoding_guide_type) is not None:
        guide = extras.guided_decoding_guide
        forms = {
            "json": {"json_object": True},
            "json_schema": {"json": guide},
            "regex": {kind: guide},
        }
        fields["structured_outputs"] = forms[kind]
    if fields.get("bad_words") == [""]:
        del fields["bad_words"]
    # To TensorRT-LLM 0 means unset, and with nothing set it is greedy.
    if fields.get("top_p") == 0:
        del fields["top_p"]
    if not any(fields.get(name) for name in ("top_k", "top_p")):
        fields.setdefault("temperature", 0)
    if extras.end_id is not None:
        fields |= {"ignore_eos": True, "stop_token_ids": [extras.end_id] * (extras.end_id >= 0)}
    fields |= {"prompt": extras.text_input, "model": model, "stream": stream, "echo": False}
    their_names = {_RENAMED[key]: key for key in given if key in _RENAMED}
    try:
        with naming_the_field():
            completion = msgspec.convert(fields, CompletionRequest, strict=False, str_keys=True)
    except RequestError as error:
        if (ours := error.param) in their_names:
            error.args = (str(error).replace(f"`{ours}", f"`{their_names[ours]}"),)
        raise
    if completion.n not in (None, 1):
        raise unsupported(their_names.get("n", "n"), " above 1 on this route")
    decline_model_defaults(completion)
    repeats_input = not stream and not extras.exclude_input_in_output
    return completion, extras.text_input if repeats_input else ""


def _flattened(body: Json) -> Json:
    given = dict(body)
    for name in ("parameters", "sampling_parameters"):
        nested: Any = given.pop(name, None) or {}
        if isinstance(nested, str):
            nested = parse_embedded(nested, JsonGauge())
        if not isinstance(nested, dict):
            raise RequestError(f"{name} must be an object", param=name)
        given |= nested
    return {key: value for key, value in given.items() if value not in (None, "")}


class TritonFormat(ReplyFormat):
    def __init__(self, generation: Generation, lead_text: str, request_id: object) -> None:
        super().__init__(generation)
        self._head = {"model_name": generation.request.model, "model_version": VERSION}
        if isinstance(request_id, str) and request_id:
            self._head["id"] = check_id(request_id)
        self._lead_text = lead_text

    def whole(self, deltas: list[Delta]) -> Json:
        return self._head | {"text_output": self._lead_text + deltas[0].text} | self._trace(0)

    def events(self, delta: Delta) -> bytes:
        if delta.finish_reason is not None:
            return event(self.whole([delta]))
        return event(self._head | {"text_output": delta.text}) if delta.text else b""

    def failure(self, error: RequestError) -> bytes:
        return event(triton_error(error))
