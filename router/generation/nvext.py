"""Dynamo's `nvext` object. Each field that changes the reply is honoured or refused by name."""

from functools import cache
from typing import TYPE_CHECKING, Any

import msgspec

from protocol.errors import RequestError
from router.generation.errors import unsupported

if TYPE_CHECKING:
    from router.generation.options import Options

# These mean the same as the request's own fields of the same names.
_SHARED = (
    "ignore_eos",
    "top_k",
    "min_p",
    "repetition_penalty",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "cache_salt",
)
_NO_WORKER_IDS = ", because Baton places every request itself"
_USE_TRACE = "; use return_token_ids for token ids, or X-Baton-Trace: 1 for workers and timings"
# Each with the advice that its error gives.
_REFUSED = {
    "guided_grammar": "",
    "max_thinking_tokens": "",
    "metadata_upload": "",
    "token_data": "; send the token ids as the prompt of /v1/completions",
    "annotations": _USE_TRACE,
    "extra_fields": _USE_TRACE,
    "backend_instance_id": _NO_WORKER_IDS,
    "prefill_worker_id": _NO_WORKER_IDS,
    "decode_worker_id": _NO_WORKER_IDS,
    "dp_rank": _NO_WORKER_IDS,
    "prefill_dp_rank": _NO_WORKER_IDS,
    "routing_constraints": _NO_WORKER_IDS,
}


def apply_nvext(request: "Options", nvext: dict[str, Any], *, has_raw_prompt: bool) -> None:
    """Moves what `nvext` asks for to the request's own fields. Its hints to Dynamo's router,
    such as `agent_hints.osl`, change no reply and are ignored."""
    for name, advice in _REFUSED.items():
        # 0 is a worker's id, and a number of tokens.
        if (value := nvext.get(name)) or type(value) is int:
            raise unsupported(f"nvext.{name}", advice)
    if nvext.get("use_raw_prompt") and not has_raw_prompt:
        raise unsupported("nvext.use_raw_prompt", " on this route; use /v1/completions")
    for name in _SHARED:
        if nvext.get(name) is not None:
            value = _checked(nvext, name, _field_types(type(request))[name])
            if getattr(request, name) not in (None, value):
                param = f"nvext.{name}"
                raise RequestError(f"{name} and {param} differ; send only one", param=param)
            setattr(request, name, value)
    if _checked(nvext, "greed_sampling", bool | None):
        request.temperature = 0
    hints = _checked(nvext, "agent_hints", _AgentHints | None)
    if hints is not None and hints.priority is not None and request.priority is None:
        # In Dynamo a larger number goes sooner.
        request.priority = -max(-(1 << 30), min(hints.priority, 1 << 30))


class _AgentHints(msgspec.Struct):
    priority: int | None = None


@cache
def _field_types(kind: type[msgspec.Struct]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(kind)}


def _checked(nvext: dict[str, Any], name: str, kind: Any) -> Any:
    try:
        return msgspec.convert(nvext.get(name), kind)
    except msgspec.ValidationError as error:
        raise RequestError(f"nvext.{name}: {error}", param=f"nvext.{name}") from None
