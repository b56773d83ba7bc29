"""TGI's replies. A stream has an event for each token, and not for each piece of text."""

import math

from starlette.responses import Response

from protocol.errors import RequestError
from protocol.tokens import order_tokens
from router.api.tgi.body import TgiParameters
from router.generation.delta import Delta
from router.generation.generation import Generation
from router.generation.options import Json
from router.http.reply_format import ReplyFormat, error_message, event
from router.http.responses import json_response
from router.text.detokenizer import Detokenizer

# Enough of a prompt to tell whether its continuation starts with a space.
_CONTEXT_TOKENS = 8


def tgi_error(error: RequestError) -> Json:
    """Hugging Face's clients choose their exception by `error_type`."""
    kind = "generation" if error.status >= 500 else "validation"
    if error.status in (429, 503):
        kind = "overloaded"
    elif error.status in (401, 403):
        kind = "authentication"
    return {"error": error_message(error), "error_type": kind}


class TgiFormat(ReplyFormat):
    def __init__(
        self, generation: Generation, inputs: str, parameters: TgiParameters, *, in_list: bool
    ) -> None:
        """`POST /` gives a whole reply `in_list`."""
        super().__init__(generation)
        self._parameters = parameters
        self._in_list = in_list
        self._lead_text = inputs if parameters.return_full_text else ""
        self._choice = choice = generation.choices[0]
        self._is_scored = choice.order.sampling.HasField("top_logprobs")
        self._vocabulary = vocabulary = generation.request.vocabulary
        context = order_tokens(choice.order)[-_CONTEXT_TOKENS:]
        self._detokenizer = Detokenizer(vocabulary, vocabulary.hidden, context)
        self._texts: list[str] = []
        self._written_tokens = self._written_chars = 0

    def whole(self, deltas: list[Delta]) -> Json | Response:
        (delta,) = deltas
        reply: Json = {"generated_text": self._lead_text + delta.text}
        if self._parameters.has_details:
            self._texts.append(delta.text)
            tokens = self._new_tokens(delta)
            reply["details"] = self._details(delta) | {"prefill": self._prefill(), "tokens": tokens}
            if self._parameters.top_n_tokens:
                reply["details"]["top_tokens"] = self._top_tokens(delta)
        reply |= self._trace(0)
        return json_response([reply]) if self._in_list else reply

    def events(self, delta: Delta) -> bytes:
        self._texts.append(delta.text)
        first_index, is_last = self._written_tokens + 1, delta.finish_reason is not None
        tokens = self._new_tokens(delta)
        if is_last and not tokens:
            # The worker ended the reply after its last token had been written.
            last = self._choice.state.generated[-1]
            tokens = [{"id": last, "text": self._rest(), "logprob": None, "special": False}]
        events: list[Json] = [
            {"index": index, "token": token, "generated_text": None, "details": None}
            for index, token in enumerate(tokens, first_index)
        ]
        if self._parameters.top_n_tokens:
            for each, top_tokens in zip(events, self._top_tokens(delta), strict=False):
                each["top_tokens"] = top_tokens
        if is_last:
            last_event = events[-1]
            last_event["generated_text"] = self._lead_text + "".join(self._texts)
            if self._parameters.has_details:
                input_length = {"input_length": self.generation.prompt_tokens}
                last_event["details"] = self._details(delta) | input_length
            last_event |= self._trace(0)
        return b"".join(map(event, events))

    def failure(self, error: RequestError) -> bytes:
        self.rename(error)
        return event(tgi_error(error))

    def _new_tokens(self, delta: Delta) -> list[Json]:
        """Those of this delta. Their texts, less the special ones, add up to the reply."""
        is_last, start = delta.finish_reason is not None, self._written_tokens
        # Many scores are written in a thread, and more tokens may come meanwhile.
        end = start + len(delta.scores) if self._is_scored and not is_last else self._choice.tokens
        logprobs = [each.logprob for each in delta.scores]
        stop_tokens = self._choice.order.sampling.stop_token_ids
        tokens = []
        for at, token in enumerate(self._choice.state.generated[start:end]):
            # The token that ends a turn has no score.
            entry = self._token(token, logprobs[at] if at < len(logprobs) else None)
            entry["special"] |= token in stop_tokens
            if not entry["special"]:
                # A stop string may end inside the last token, and a character may be incomplete.
                ends_reply = is_last and start + at + 1 == end
                entry["text"] = self._rest() if ends_reply else self._detokenizer.push(token)
                self._written_chars += len(entry["text"])
            tokens.append(entry)
        self._written_tokens = end
        return tokens

    def _rest(self) -> str:
        return "".join(self._texts)[self._written_chars :]

    def _token(self, token: int, logprob: float | None) -> Json:
        return {
            "id": token,
            "text": self._vocabulary.spelling(token)[0],
            "logprob": logprob if logprob is not None and math.isfinite(logprob) else None,
            "special": token in self._vocabulary.hidden,
        }

    def _top_tokens(self, delta: Delta) -> list[list[Json]]:
        return [[self._token(*each) for each in scored.top] for scored in delta.scores]

    def _prefill(self) -> list[Json]:
        if not self._parameters.decoder_input_details:
            return []
        # Nothing comes before the first token to predict it.
        logprobs = [None, *(each.logprob for each in self._choice.state.prompt_logprobs)]
        tokens = map(self._token, order_tokens(self._choice.order), logprobs)
        return [{key: each[key] for key in ("id", "text", "logprob")} for each in tokens]

    def _details(self, delta: Delta) -> Json:
        sampling, tokens = self._choice.order.sampling, self._choice.tokens
        reason = "length"
        if delta.finish_reason == "stop":
            ends_turn = self._choice.state.generated[tokens - 1] in sampling.stop_token_ids
            reason = "eos_token" if ends_turn or not self._parameters.stop else "stop_sequence"
        seed = sampling.seed if sampling.temperature else None
        return {"finish_reason": reason, "generated_tokens": tokens, "seed": seed}
