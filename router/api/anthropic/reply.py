"""A message and its content blocks, whole or as a stream of events."""

import secrets

from protocol.errors import RequestError
from router.api.anthropic.body import MessagesBody
from router.api.anthropic.conversation import SIGNATURE_PREFIX
from router.api.anthropic.errors import anthropic_error
from router.api.omitted_tools import omitted_tools_headers
from router.generation.delta import Delta
from router.generation.generation import Generation
from router.generation.options import Json
from router.http.reply_format import ReplyFormat, named_event
from router.text.bounded_json import JsonGauge, parse_embedded
from router.text.reply_parser import Part

# For each kind of part: the type of the delta that carries its text, and the field that it is in.
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}


class MessagesFormat(ReplyFormat):
    def __init__(self, generation: Generation, body: MessagesBody) -> None:
        super().__init__(generation)
        self.headers = omitted_tools_headers(body.omitted_tool_types)
        self._max_tokens = body.max_tokens
        self._hides_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._has_begun = False
        # The block that is being streamed, and the kind of part that continues it.
        self._index = -1
        self._open_kind: str | None = None
        self._hidden_reasoning: list[str] = []

    def whole(self, deltas: list[Delta]) -> Json:
        blocks: list[Json] = []
        for part in self._parts(deltas[0]):
            if part.kind == "arguments":
                blocks[-1]["input"] = _tool_input(part.text)
            else:
                blocks.append(self._whole_block(part))
        return self._message(blocks) | self._stop(deltas[0]) | self._trace(0)

    def events(self, delta: Delta) -> bytes:
        data = b""
        if not self._has_begun:
            self._has_begun = True
            data = _event("message_start", message=self._message([]))
        for part in self._parts(delta):
            data += self._part_events(part)
        if delta.finish_reason is None:
            return data
        last = {"delta": self._stop(delta), "usage": self._usage()} | self._trace(0)
        return data + self._close() + _event("message_delta", **last)

    def ending(self) -> bytes:
        return _event("message_stop")

    def failure(self, error: RequestError) -> bytes:
        return named_event("error", anthropic_error(error))

    def _parts(self, delta: Delta) -> list[Part]:
        if not self._max_tokens:
            return []
        # Clients read the first block without looking, so an empty reply has an empty text.
        is_empty = delta.finish_reason is not None and not (delta.parts or self._open_kind)
        return [Part("content", delta.text)] if delta.text or is_empty else delta.parts

    def _whole_block(self, part: Part) -> Json:
        block = _empty_block(part)
        if part.kind == "content":
            block["text"] = part.text
        elif part.kind == "reasoning":
            shown, hidden = ("", part.text) if self._hides_thinking else (part.text, "")
            block |= {"thinking": shown, "signature": SIGNATURE_PREFIX + hidden}
        return block

    def _part_events(self, part: Part) -> bytes:
        data = b"" if part.kind == self._open_kind else self._close() + self._open(part)
        if part.kind == "reasoning" and self._hides_thinking:
            self._hidden_reasoning.append(part.text)
        elif part.kind != "call":
            data += self._block_delta(*_DELTAS[part.kind], part.text)
        return data

    def _open(self, part: Part) -> bytes:
        self._index += 1
        self._open_kind = "arguments" if part.kind == "call" else part.kind
        return _event("content_block_start", index=self._index, content_block=_empty_block(part))

    def _close(self) -> bytes:
        if self._open_kind is None:
            return b""
        data = b""
        if self._open_kind == "reasoning":
            signature = SIGNATURE_PREFIX + "".join(self._hidden_reasoning)
            self._hidden_reasoning.clear()
            data = self._block_delta("signature_delta", "signature", signature)
        return data + _event("content_block_stop", index=self._index)

    def _block_delta(self, kind: str, field: str, text: str) -> bytes:
        return _event("content_block_delta", index=self._index, delta={"type": kind, field: text})

    def _message(self, blocks: list[Json]) -> Json:
        return {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self.generation.request.model,
            "content": blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop(self, last: Delta) -> Json:
        choice, sequence = self.generation.choices[0], None
        if not self._max_tokens:
            reason = "max_tokens"
        elif last.finish_reason == "tool_calls":
            reason = "tool_use"
        elif last.finish_reason == "length":
            is_full = choice.tokens < self._max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        else:
            sequence = choice.stop_string
            reason = "end_turn" if sequence is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Unlike OpenAI's, this count of input tokens leaves out the cached ones."""
        used = self.generation.usage()
        return {
            "input_tokens": used.prompt_tokens - used.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": used.cached_tokens,
            "output_tokens": used.completion_tokens,
            "output_tokens_details": {"thinking_tokens": used.reasoning_tokens},
        }


def _empty_block(part: Part) -> Json:
    if part.kind == "call":
        call_id = f"toolu_{secrets.token_hex(12)}"
        return {"type": "tool_use", "id": call_id, "name": part.text, "input": {}}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}


def _tool_input(arguments: str) -> Json:
    """It must be an object, even if the model was cut off or wrote something else."""
    try:
        parsed = parse_embedded(arguments, JsonGauge())
    except RequestError:
        parsed = None
    # An empty object would lose the text, and could pass for a valid call.
    return {"invalid_json": arguments} if parsed is None else parsed


def _event(name: str, /, **fields: object) -> bytes:
    return named_event(name, {"type": name, **fields})
