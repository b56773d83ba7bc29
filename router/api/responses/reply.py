"""A response and the events that build it up. A whole reply is what those events end in."""

import secrets
import time

from protocol.errors import RequestError
from router.api.omitted_tools import omitted_tools_headers
from router.api.openai.formats import new_call_id
from router.api.openai.logprobs import chat_logprobs
from router.api.responses.body import PARAM_NAMES, ResponsesBody
from router.api.responses.custom_input import CustomInput
from router.api.responses.tools import ResponsesTools
from router.generation.delta import Delta
from router.generation.generation import Generation
from router.generation.options import Json
from router.http.reply_format import ReplyFormat, error_body, named_event
from router.text.reply_parser import Part

# For each type of item: the prefix of its id, and of the events that carry its text.
_ITEMS = {
    "message": ("msg", "response.output_text"),
    "reasoning": ("rs", "response.reasoning_text"),
    "function_call": ("fc", "response.function_call_arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input"),
}
_ITEM_OF_PART = {"content": "message", "reasoning": "reasoning"}


class ResponsesFormat(ReplyFormat):
    def __init__(
        self, generation: Generation, body: ResponsesBody, toolset: ResponsesTools
    ) -> None:
        super().__init__(generation)
        self.headers = omitted_tools_headers(toolset.omitted_types)
        self._toolset = toolset
        self._output: list[Json] = []
        self._response = _new_response(generation.request.model, body) | {"output": self._output}
        self._written: list[bytes] = []
        self._sequence_number = 0
        # The item that is being written, and its text and log probabilities so far.
        self._item: Json | None = None
        self._texts: list[str] = []
        self._logprobs: list[Json] = []
        # Set while that item is a custom tool's call.
        self._custom_input: CustomInput | None = None
        # Of tokens whose text is still held back.
        self._early_logprobs: list[Json] = []

    def whole(self, deltas: list[Delta]) -> Json:
        self.events(deltas[0])
        return self._response

    def events(self, delta: Delta) -> bytes:
        if not self._sequence_number:
            self._emit("response.created", response=self._response)
            self._emit("response.in_progress", response=self._response)
        self._early_logprobs += chat_logprobs(delta.scores, self.generation.request.vocabulary)
        for part in delta.parts or ([Part("content", delta.text)] if delta.text else []):
            self._add(part)
        if delta.finish_reason is not None:
            self._finish("incomplete" if delta.finish_reason == "length" else "completed")
        return self._take_events()

    def failure(self, error: RequestError) -> bytes:
        detail = error_body(error)["error"]
        # Clients look for it at the top of the event, or under `error`.
        self._emit("error", **{k: v for k, v in detail.items() if k != "type"}, error=detail)
        failed = {
            "status": "failed",
            "error": {"code": "server_error", "message": detail["message"]},
        }
        self._emit("response.failed", response=self._response | failed)
        return self._take_events()

    def rename(self, error: RequestError) -> None:
        super().rename(error)
        rename_for_responses(error)

    def _add(self, part: Part) -> None:
        if part.kind == "call":
            self._open_call(part.text)
        elif part.kind == "arguments":
            self._append(self._custom_input.push(part.text) if self._custom_input else part.text)
        else:
            if self._item is None or self._item["type"] != _ITEM_OF_PART[part.kind]:
                self._open_text(_ITEM_OF_PART[part.kind])
            self._append(part.text)

    def _append(self, text: str) -> None:
        if not text:
            return
        self._texts.append(text)
        logprobs, self._early_logprobs = self._early_logprobs, []
        self._logprobs += logprobs
        self._emit_text("delta", logprobs, delta=text)

    def _open_call(self, function: str) -> None:
        tool = self._toolset.find(function)
        fields = {"call_id": new_call_id(), "name": tool.name}
        if tool.namespace:
            fields["namespace"] = tool.namespace
        if tool.is_custom:
            self._open("custom_tool_call", **fields, input="")
            self._custom_input = CustomInput()
        else:
            self._open("function_call", **fields, arguments="")

    def _open_text(self, kind: str) -> None:
        fields: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
        self._open(kind, content=[], **fields)
        self._emit("response.content_part.added", **self._place(), part=self._content_part(""))

    def _open(self, kind: str, **fields: object) -> None:
        self._close("completed")
        item_id = f"{_ITEMS[kind][0]}_{secrets.token_hex(12)}"
        self._item = {"id": item_id, "type": kind, "status": "in_progress", **fields}
        self._emit("response.output_item.added", output_index=len(self._output), item=self._item)

    def _close(self, status: str) -> None:
        if (item := self._item) is None:
            return
        if self._custom_input is not None:
            self._append(self._custom_input.flush())
            self._custom_input = None
        text = "".join(self._texts)
        if item["type"] == "function_call":
            item["arguments"] = text
            self._emit_text("done", [], name=item["name"], arguments=text)
        elif item["type"] == "custom_tool_call":
            item["input"] = text
            self._emit_text("done", [], input=text)
        else:
            item["content"] = [part := self._content_part(text)]
            self._emit_text("done", self._logprobs, text=text)
            self._emit("response.content_part.done", **self._place(), part=part)
        item["status"] = status
        self._emit("response.output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        self._item, self._texts, self._logprobs = None, [], []

    def _finish(self, status: str) -> None:
        if self._item is None:
            self._open_text("message")
        self._logprobs += self._early_logprobs
        self._close(status)
        used = self.generation.usage()
        self._response |= self._trace(0) | {
            "status": status,
            "incomplete_details": None
            if status == "completed"
            else {"reason": "max_output_tokens"},
            "usage": {
                "input_tokens": used.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": used.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": used.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": used.reasoning_tokens},
                "total_tokens": used.prompt_tokens + used.completion_tokens,
            },
        }
        self._emit(f"response.{status}", response=self._response)

    def _content_part(self, text: str) -> Json:
        assert self._item is not None
        if self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}

    def _place(self) -> Json:
        assert self._item is not None
        place = {"item_id": self._item["id"], "output_index": len(self._output)}
        return place if "call_id" in self._item else place | {"content_index": 0}

    def _emit_text(self, stage: str, logprobs: list[Json], **fields: object) -> None:
        assert self._item is not None
        if (kind := self._item["type"]) == "message":
            fields["logprobs"] = logprobs
        self._emit(f"{_ITEMS[kind][1]}.{stage}", **self._place(), **fields)

    def _emit(self, name: str, /, **fields: object) -> None:
        if self.generation.streamed:
            content = {"type": name, "sequence_number": self._sequence_number, **fields}
            self._written.append(named_event(name, content))
        self._sequence_number += 1

    def _take_events(self) -> bytes:
        written, self._written = self._written, []
        return b"".join(written)


def rename_for_responses(error: RequestError) -> None:
    error.param = PARAM_NAMES.get(error.param or "", error.param)


def _new_response(model: str, body: ResponsesBody) -> Json:
    text_format: Json = {"type": "text"}
    if body.text is not None and (given := body.text.format) is not None:
        text_format = {"type": given.type}
        if given.type == "json_schema":
            text_format |= {
                "name": given.name or "response",
                "schema": given.schema or {},
                "strict": given.strict,
            }
    return {
        "id": f"resp_{secrets.token_hex(12)}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata or {},
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "previous_response_id": None,
        "store": False,
        "temperature": 1 if body.temperature is None else body.temperature,
        "text": {"format": text_format},
        "tool_choice": body.tool_choice or "auto",
        "tools": body.tools or [],
        "top_p": 1 if body.top_p is None else body.top_p,
        "truncation": body.truncation or "disabled",
    }
