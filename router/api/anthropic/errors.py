"""Anthropic's error object. It has no `param`, so the message names the field."""

from protocol.errors import RequestError
from router.generation.options import Json
from router.http.reply_format import error_message

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# What the chat request calls a parameter, and what this API does.
_FIELDS = {
    "prompt": "messages",
    "continue_final_message": "messages",
    "response_format": "output_config.format",
    "reasoning_effort": "output_config.effort",
}


def anthropic_error(error: RequestError) -> Json:
    message = error_message(error)
    if error.code == "context_length_exceeded":
        # Anthropic's own words, which agents look for to tell that they must shorten the prompt.
        message = f"messages: prompt is too long. {message}"
    elif error.code == "missing_api_key":
        message = "send an API key in the header `X-Api-Key: KEY` or `Authorization: Bearer KEY`"
    elif error.param:
        field = _FIELDS.get(error.param, error.param)
        # "prompt" is also a plain word in messages.
        message = message.replace(error.param, field) if "_" in error.param else message
        message = message if message.startswith(field) else f"{field}: {message}"
    detail: Json = {"type": _TYPES.get(error.status, "invalid_request_error"), "message": message}
    if error.param == "thread":
        # On this code, the SDK's tool runner sends whole conversations instead.
        detail["details"] = {"error_code": "thread_unsupported_request", "unsupported": ["thread"]}
    return {"type": "error", "error": detail}
