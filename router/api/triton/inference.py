"""Translates an inference request's tensors to a completion, and its deltas back to tensors."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

from protocol.errors import RequestError
from router.api.triton.generate import as_completion, check_id
from router.api.triton.repository import INPUTS, OUTPUTS
from router.api.triton.tensors import Tensor, element_type, quoted
from router.generation.budget import Claim
from router.generation.delta import Delta
from router.generation.options import Json
from router.model_directory import Caller, ModelDirectory

# Of a request's inputs, outputs and parameters, and of a shape's dimensions.
MAX_ITEMS = 64


@dataclass(frozen=True)
class InferRequest:
    """What the HTTP and gRPC forms of a request have in common."""

    model_name: str
    id: str
    inputs: Sequence[Tensor]
    # The names of the outputs that it asks for.
    outputs: Sequence[str]
    parameters: Json


class Inference:
    """Building it tokenises the prompt, and raises RequestError for a faulty request."""

    def __init__(
        self,
        request: InferRequest,
        models: ModelDirectory,
        caller: Caller,
        claim: Claim,
        *,
        can_stream: bool,
    ) -> None:
        given = _read_inputs(request.inputs)
        stream = bool(given.get("stream"))
        if stream and not can_stream:
            message = (
                "the input 'stream' is true, but this call has only one response; use "
                "ModelStreamInfer over gRPC, or /generate_stream over HTTP"
            )
            raise RequestError(message, param="stream")
        self.id = check_id(request.id)
        self._outputs = _output_names(request.outputs, given)
        is_batched = any(len(each.shape) > 1 for each in request.inputs)
        self._count_shape = [1, 1] if is_batched else [1]
        self._reported_tokens = 0
        completion, self._lead_text = as_completion(
            request.parameters | given, request.model_name, stream=stream
        )
        model = models.route(completion, caller)
        self.generation = model.generate(completion, caller.tenant, claim)
        self.model_name = self.generation.request.model

    def outputs(self, delta: Delta) -> list[Tensor]:
        """The tensors of one response. `num_output_tokens` counts the tokens since the last."""
        tokens = self.generation.choices[0].tokens
        new_tokens, self._reported_tokens = tokens - self._reported_tokens, tokens
        shapes_and_elements: dict[str, tuple[list[int], list[Any]]] = {
            "text_output": ([1], [self._lead_text + delta.text]),
            "num_input_tokens": (self._count_shape, [self.generation.prompt_tokens]),
            "num_output_tokens": (self._count_shape, [new_tokens]),
        }
        return [
            Tensor(name, OUTPUTS[name].datatype, *shapes_and_elements[name])
            for name in self._outputs
        ]


def refuse_shared_memory(name: str, parameters: Container[str]) -> None:
    """`parameters` are those of the input or output of that name."""
    if "shared_memory_region" in parameters:
        raise RequestError(f"{quoted(name)} is in shared memory, which is not supported")


def _read_inputs(tensors: Sequence[Tensor]) -> Json:
    given: Json = {}
    for tensor in tensors:
        if tensor.name in given:
            raise tensor.error("is given twice")
        given[tensor.name] = _read_input(tensor)
    if not given.get("text_input"):
        raise RequestError("the input 'text_input' is missing or empty", param="text_input")
    return given


def _read_input(tensor: Tensor) -> Any:
    if (spec := INPUTS.get(tensor.name)) is None:
        raise tensor.error("is not supported; the model's metadata lists its inputs")
    # Any width will do, as releases of the TensorRT-LLM backend differ in them.
    kind = element_type(spec.datatype)
    if element_type(tensor.datatype) is not kind:
        raise tensor.error(f"must have the datatype {spec.datatype}, not {quoted(tensor.datatype)}")
    shape = list(tensor.shape)
    if not (shape and shape[:-1] in ([], [1]) and spec.size in (-1, shape[-1])):
        size = "N" if spec.size == -1 else spec.size
        advice = "; send each prompt as a request of its own" if shape[1:] and shape[0] > 1 else ""
        raise tensor.error(f"must have the shape [{size}] or [1, {size}], not {shape}{advice}")
    elements = tensor.elements()
    # JSON writes a whole number with no point.
    if any(type(each) is not kind and (kind, type(each)) != (float, int) for each in elements):
        raise tensor.error(f"has an element that is not of the datatype {tensor.datatype}")
    return elements if spec.size == -1 else elements[0]


def _output_names(asked: Sequence[str], given: Json) -> list[str]:
    for name in asked:
        if name not in OUTPUTS:
            message = f"the output {quoted(name)} is not supported; there is {', '.join(OUTPUTS)}"
            raise RequestError(message, param="outputs")
    by_default = (name for name in OUTPUTS if name == "text_output" or given.get(f"return_{name}"))
    return list(dict.fromkeys(asked or by_default))
