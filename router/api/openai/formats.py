"""OpenAI's chat and completion replies, whole and streamed."""

import random
import secrets
import time
from abc import abstractmethod
from typing import ClassVar

import msgspec

from protocol.errors import RequestError
from protocol.tokens import order_tokens
from protocol.worker_pb2 import TokenLogprobs
from router.api.openai.bodies import ChatBody, CompletionBody, StreamOptions, prompt_top_count
from router.api.openai.logprobs import chat_logprobs, completion_logprobs, prompt_logprobs
from router.generation.delta import Delta, Scored
from router.generation.generation import Generation
from router.generation.options import Json
from router.http.reply_format import ReplyFormat, encode_line, event
from router.text.detokenizer import Detokenizer
from router.text.reply_parser import Part

# Stands for the text in a chunk that is encoded once. Encoded JSON has no such byte.
_GAP = b"\0"


class ChoicesFormat(ReplyFormat):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    # vLLM describes a completion's prompt in each choice, and a chat's beside the choices.
    has_prompt_in_choice: ClassVar[bool]

    def __init__(
        self, generation: Generation, body: ChatBody | CompletionBody, top_count: int | None
    ) -> None:
        """`top_count` is the number of alternatives, or None if the reply has no `logprobs`."""
        super().__init__(generation)
        self._scored = top_count is not None
        self._top_count = top_count
        self._prompt_top_count = None if body.prompt_logprobs is None else prompt_top_count(body)
        # With `return_token_ids`, how many ids of each choice have been written.
        self._written_ids = [0] * len(generation.choices) if body.return_token_ids else None
        options = body.stream_options or StreamOptions()
        self._ends_with_usage = bool(options.include_usage)
        self._usage_in_chunks = self._ends_with_usage and bool(options.continuous_usage_stats)
        self._head: Json = {
            "id": f"{self.id_prefix}-{random.getrandbits(96):024x}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": generation.request.model,
        }
        self._begun: set[int] = set()
        # For each choice whose chunks differ only in their text, what comes before and after it.
        self._frames: dict[int, list[bytes]] = {}

    def whole(self, deltas: list[Delta]) -> Json:
        deltas.sort(key=lambda delta: delta.index)
        reply = self._head | {
            "object": self.whole_object,
            "choices": [self._choice(delta, first=True) for delta in deltas],
            "usage": self._usage(),
            **self._trace(0),
        }
        if self._written_ids is not None or self._prompt_top_count is not None:
            self._add_token_fields(reply, deltas, first=True)
        return reply

    def events(self, delta: Delta) -> bytes:
        frame = self._frames.get(delta.index)
        if frame is not None and delta.finish_reason is None and not delta.parts:
            return encode_line(delta.text).join(frame) if delta.text else b""
        first = delta.index not in self._begun
        has_ids = self._written_ids is not None
        has_news = delta.text or delta.parts or delta.scores or delta.finish_reason
        if not (first or has_news or has_ids):
            return b""
        chunk = self._chunk(self._choice(delta, first=first))
        if has_ids:
            self._add_token_fields(chunk, [delta], first=first)
        if delta.finish_reason is not None:
            chunk |= self._trace(delta.index)
        elif first and not (self._scored or self._usage_in_chunks or has_ids):
            plain = {"index": delta.index, **self._text_delta(msgspec.Raw(_GAP))}
            plain |= {"logprobs": None, "finish_reason": None}
            self._frames[delta.index] = event(self._chunk(plain)).split(_GAP)
        self._begun.add(delta.index)
        return event(chunk)

    def ending(self) -> bytes:
        done = b"data: [DONE]\n\n"
        if not self._ends_with_usage:
            return done
        return event(self._head | {"choices": [], "usage": self._usage()}) + done

    def rename(self, error: RequestError) -> None:
        """Workers score a prompt in one way, whichever parameter asked for it."""
        super().rename(error)
        is_unasked = error.param == "echo" or (error.param == "logprobs" and not self._scored)
        if self._prompt_top_count is not None and error.param and is_unasked:
            error.args = (str(error).replace(error.param, "prompt_logprobs"),)
            error.param = "prompt_logprobs"

    @abstractmethod
    def _choice(self, delta: Delta, *, first: bool) -> Json: ...

    @abstractmethod
    def _text_delta(self, text: object) -> Json: ...

    def _add_token_fields(self, reply: Json, deltas: list[Delta], *, first: bool) -> None:
        """Adds what vLLM returns for `return_token_ids` and `prompt_logprobs`."""
        for choice, delta in zip(reply["choices"], deltas, strict=True):
            if self._written_ids is not None:
                choice["token_ids"] = self._new_token_ids(delta, self._written_ids)
            if first and self.has_prompt_in_choice:
                choice |= self._prompt_fields(delta.index)
        if first and not self.has_prompt_in_choice:
            reply |= self._prompt_fields(deltas[0].index)

    def _new_token_ids(self, delta: Delta, written_ids: list[int]) -> list[int]:
        choice, start = self.generation.choices[delta.index], written_ids[delta.index]
        # A thread may write a delta that has scores, while the choice gains more tokens.
        is_behind = self._scored and delta.finish_reason is None
        written_ids[delta.index] = end = start + len(delta.scores) if is_behind else choice.tokens
        return list(choice.state.generated[start:end])

    def _prompt_fields(self, index: int) -> Json:
        state, fields = self.generation.choices[index].state, dict[str, object]()
        prompt = order_tokens(state.template)[: state.template.prompt_tokens]
        if self._written_ids is not None:
            fields["prompt_token_ids"] = list(prompt)
        if (top_count := self._prompt_top_count) is not None:
            pairs = zip(prompt[1:], state.prompt_logprobs, strict=True)
            scores = [Scored.of(token, 0, logprobs) for token, logprobs in pairs]
            vocabulary = self.generation.request.vocabulary
            fields["prompt_logprobs"] = prompt_logprobs(scores, top_count, vocabulary)
        return fields

    def _as_asked(self, scores: list[Scored]) -> list[Scored]:
        """Without the further alternatives that the worker sent for `prompt_logprobs`."""
        if self._prompt_top_count is None:
            return scores
        return [each._replace(top=each.top[: self._top_count]) for each in scores]

    def _chunk(self, choice: Json) -> Json:
        chunk = self._head | {"choices": [choice]}
        if self._ends_with_usage:
            chunk["usage"] = self._usage() if self._usage_in_chunks else None
        return chunk

    def _usage(self) -> Json:
        used = self.generation.usage()
        return {
            "prompt_tokens": used.prompt_tokens,
            "completion_tokens": used.completion_tokens,
            "total_tokens": used.prompt_tokens + used.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": used.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": used.reasoning_tokens},
        }


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


class ChatFormat(ChoicesFormat):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    has_prompt_in_choice = False

    def __init__(self, generation: Generation, body: ChatBody) -> None:
        super().__init__(generation, body, (body.top_logprobs or 0) if body.logprobs else None)
        self._uses_functions = bool(body.functions and not body.tools)
        self._calls = [0] * len(self.generation.choices)

    def _text_delta(self, text: object) -> Json:
        return {"delta": {"content": text}}

    def _choice(self, delta: Delta, *, first: bool) -> Json:
        message = self._message(delta.index, delta.parts or [Part("content", delta.text)])
        if first:
            calls = "tool_calls" in message or "function_call" in message
            message = {"role": "assistant", "content": None if calls else ""} | message
        logprobs = None
        if self._scored:
            scores = self._as_asked(delta.scores)
            logprobs = {
                "content": chat_logprobs(scores, self.generation.request.vocabulary),
                "refusal": None,
            }
        reason: str | None = delta.finish_reason
        if reason == "tool_calls" and self._uses_functions:
            reason = "function_call"
        content = {"delta": message} if self.generation.streamed else {"message": message}
        if not self.generation.streamed:
            message["refusal"] = None
        return {"index": delta.index, **content, "logprobs": logprobs, "finish_reason": reason}

    def _message(self, index: int, parts: list[Part]) -> Json:
        message: Json = {}
        calls: list[Json] = []
        for part in parts:
            if part.kind == "call":
                self._calls[index] += 1
                function = {"name": part.text, "arguments": ""}
                calls.append({"id": new_call_id(), "type": "function", "function": function})
            elif part.kind == "arguments":
                # Of a call that an earlier chunk began, if there is none here.
                calls = calls or [{"function": {}}]
                calls[-1]["function"]["arguments"] = part.text
            elif part.kind == "reasoning":
                # Clients know it by one name or the other.
                message["reasoning_content"] = message["reasoning"] = part.text
            elif part.text:
                message["content"] = message.get("content", "") + part.text
        if calls and self._uses_functions:
            message["function_call"] = calls[0]["function"]
        elif calls:
            if self.generation.streamed:
                for at, call in enumerate(calls, self._calls[index] - len(calls)):
                    call["index"] = at
            message["tool_calls"] = calls
        return message


class CompletionFormat(ChoicesFormat):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    has_prompt_in_choice = True

    def __init__(self, generation: Generation, body: CompletionBody) -> None:
        super().__init__(generation, body, body.logprobs)
        self._n = body.n or 1
        self._echoes = generation.request.echoes

    def _text_delta(self, text: object) -> Json:
        return {"text": text}

    def _choice(self, delta: Delta, *, first: bool) -> Json:
        echo = self._echoes[delta.index // self._n] if self._echoes else ""
        logprobs = None
        if self._scored:
            scores = delta.scores
            if echo:
                scores = [s._replace(offset_chars=s.offset_chars + len(echo)) for s in scores]
            scores_prompt = first and bool(self._echoes)
            if scores_prompt:
                scores = self._prompt_scores(delta.index, echo) + scores
            vocabulary = self.generation.request.vocabulary
            logprobs = completion_logprobs(self._as_asked(scores), vocabulary)
            if scores_prompt:
                # Nothing comes before the first token to predict it.
                logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        return {
            "index": delta.index,
            "text": echo + delta.text if first else delta.text,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
        }

    def _prompt_scores(self, index: int, echo: str) -> list[Scored]:
        state, vocabulary = self.generation.choices[index].state, self.generation.request.vocabulary
        detokenizer = Detokenizer(vocabulary, vocabulary.hidden)
        scores, offset_chars = [], 0
        prompt = order_tokens(state.template)[: state.template.prompt_tokens]
        for token, logprobs in zip(prompt, [TokenLogprobs(), *state.prompt_logprobs], strict=True):
            scores.append(Scored.of(token, offset_chars, logprobs))
            offset_chars += len(detokenizer.push(token))
            # A special token is in the echo if the client spelled it, and not if it was added.
            if token in vocabulary.hidden:
                spelled = vocabulary.spelling(token)[0]
                offset_chars += len(spelled) if echo.startswith(spelled, offset_chars) else 0
        return scores
