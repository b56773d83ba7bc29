"""From a request's body to a reply that is ready to start. It blocks; any thread may call it."""

import random
from array import array
from collections.abc import Sequence

from msgspec import Struct

from protocol.errors import RequestError
from protocol.order_size import TOKEN_MEMORY_BYTES, order_memory_bytes
from protocol.worker_pb2 import WorkOrder
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.refusals import too_long
from router.generation.budget import Claim
from router.generation.catalog import Catalog
from router.generation.chat_prompts import ChatPrompts
from router.generation.generation import Choice, Reply
from router.generation.grammars import read_constraint
from router.generation.options import Options
from router.generation.orders import OrderBuilder
from router.generation.prompt_caches import PromptCaches
from router.generation.request import ChatRequest, CompletionRequest
from router.observability.metrics.counts import Counts
from router.settings import RouterSpec
from router.tenants.tenant import Tenant
from router.text.allowance import spend_on_copies
from router.text.codec import Codec, TooManyTokens, TooMuchText
from router.text.detokenizer import Detokenizer
from router.text.prompt_cache import Prompt
from router.text.reply_parser import ReplyParser
from router.text.stop_strings import StopStrings
from router.text.vocabulary import Vocabulary

# Over all of a request's choices, each of which has a copy of its prompt.
MAX_REQUEST_TOKENS = 8 << 20
# For a text that is only counted, or cut down, and so may be longer than the context.
MAX_TOKENIZED_TOKENS = 1 << 18
# OpenAI's default on /v1/completions. A chat reply may fill the context.
_DEFAULT_COMPLETION_TOKENS = 16
# Enough of a prompt to tell whether its continuation starts with a space.
_CONTEXT_TOKENS = 8
# A choice's echo is held as its text, and again in the encoded reply.
_ECHO_COPIES = 2


class PreparedRequest(Struct, frozen=True):
    reply: Reply
    model: str
    vocabulary: Vocabulary
    # With `echo`, the text of each prompt.
    echoes: list[str]
    grammar_param: str | None


class Preprocessor:
    def __init__(
        self,
        spec: RouterSpec,
        codec: Codec,
        catalog: Catalog,
        dispatcher: Dispatcher,
        counts: Counts,
    ) -> None:
        self.chat_prompts = ChatPrompts(codec, catalog, spec.api)
        self.orders = OrderBuilder(codec, catalog, spec.max_context_tokens, random.Random())
        self.max_tokenized_tokens = max(MAX_TOKENIZED_TOKENS, spec.max_context_tokens)
        self._caches = PromptCaches(spec)
        self._spec = spec
        self._codec = codec
        self._dispatcher = dispatcher
        self._counts = counts

    def chat(self, body: ChatRequest, tenant: Tenant, claim: Claim) -> PreparedRequest:
        top_logprobs = (body.top_logprobs or 0) if body.logprobs else None
        shared = self.orders.shared(body, tenant, top_logprobs)
        max_tokens = body.max_completion_tokens or body.max_tokens or 0
        try:
            prompt = self.chat_prompts.build(
                body, self._limit_tokens(body), self._caches.scope(shared)
            )
        except TooManyTokens as error:
            raise self._too_long(error, max_tokens) from None
        except TooMuchText as error:
            raise self._too_much_text(error, "messages") from None
        if prompt.grammar is not None:
            shared.grammar.CopyFrom(prompt.grammar)
        tokens, keys = self._truncated(prompt.encoded, body, max_tokens)
        _check_size(len(tokens), body)
        _claim_choices(claim, body, order_memory_bytes(shared) + TOKEN_MEMORY_BYTES * len(tokens))
        shape = prompt.shape
        hidden = self.chat_prompts.hidden_from_parser if shape else self._codec.vocabulary.hidden
        context = tokens[-_CONTEXT_TOKENS:] if body.continue_final_message else []
        choices = []
        for order in self.orders.for_prompt(shared, body, tokens, max_tokens):
            choices.append(choice := self._choice(order, keys, body, hidden, context))
            choice.parser = ReplyParser(shape) if shape else None
        return self._prepared(body, tenant, choices, [], prompt.grammar_param)

    def completion(self, body: CompletionRequest, tenant: Tenant, claim: Claim) -> PreparedRequest:
        shared = self.orders.shared(body, tenant, body.logprobs)
        shared.sampling.prompt_logprobs = bool(body.echo) and body.logprobs is not None
        if (constraint := read_constraint(body)) is not None:
            shared.grammar.CopyFrom(constraint.grammar())
        choices: list[Choice] = []
        prompts, total_tokens = body.prompts(), 0
        # For all prompts at once, so that a request with no room is refused before any work.
        _claim_choices(claim, body, len(prompts) * order_memory_bytes(shared))
        echoes: list[str] = []
        for prompt in prompts:
            whole = self._encode(prompt, body, shared)
            tokens, keys = self._truncated(whole, body, body.max_tokens or 0)
            _check_size(total_tokens := total_tokens + len(tokens), body)
            echo = ""
            if body.echo:
                is_as_sent = isinstance(prompt, str) and len(tokens) == len(whole.tokens)
                echoes.append(echo := str(prompt) if is_as_sent else self._decode(tokens, body))
            _claim_choices(claim, body, TOKEN_MEMORY_BYTES * len(tokens) + _ECHO_COPIES * len(echo))
            max_tokens = self._completion_tokens(body, len(tokens))
            for order in self.orders.for_prompt(shared, body, tokens, max_tokens):
                hidden, context = self._codec.vocabulary.hidden, tokens[-_CONTEXT_TOKENS:]
                choices.append(choice := self._choice(order, keys, body, hidden, context))
                choice.silent = body.max_tokens == 0
        return self._prepared(
            body, tenant, choices, echoes, constraint.param if constraint else None
        )

    def _encode(
        self, prompt: str | list[int], body: CompletionRequest, shared: WorkOrder
    ) -> Prompt:
        if not isinstance(prompt, str):
            self.orders.check_vocabulary(prompt, "prompt")
            return Prompt(array("I", prompt), [])
        special, scope = body.add_special_tokens is not False, self._caches.scope(shared)
        try:
            return self._codec.encode(
                prompt, self._limit_tokens(body), scope, add_special_tokens=special
            )
        except TooManyTokens as error:
            raise self._too_long(error, body.max_tokens or 0) from None
        except TooMuchText as error:
            raise self._too_much_text(error, "prompt") from None

    def _decode(self, tokens: "array[int]", body: CompletionRequest) -> str:
        skip_special = body.skip_special_tokens is not False
        return self._codec.vocabulary.decode(tokens.tolist(), skip_special=skip_special)

    def _completion_tokens(self, body: CompletionRequest, prompt_tokens: int) -> int:
        if body.max_tokens is not None:
            return max(1, body.max_tokens)
        room_tokens = max(0, self._spec.max_context_tokens - prompt_tokens)
        return min(max(_DEFAULT_COMPLETION_TOKENS, body.min_tokens or 0), room_tokens)

    def _limit_tokens(self, body: Options) -> int:
        truncates = body.truncate_prompt_tokens
        return self.max_tokenized_tokens if truncates else self._spec.max_context_tokens

    def _truncated(self, prompt: Prompt, body: Options, max_tokens: int) -> Prompt:
        if not (kept_tokens := body.truncate_prompt_tokens):
            return prompt
        if kept_tokens == -1:
            kept_tokens = max(1, self._spec.max_context_tokens - max(1, max_tokens))
        if kept_tokens >= len(prompt.tokens):
            return prompt
        # Its blocks now begin elsewhere, and have other keys.
        return Prompt(prompt.tokens[-kept_tokens:], [])

    def _too_long(self, error: TooManyTokens, max_tokens: int) -> RequestError:
        return too_long(f"at least {error.least_tokens}", max_tokens, self._spec.max_context_tokens)

    def _too_much_text(self, error: TooMuchText, param: str) -> RequestError:
        return RequestError(
            # It begins as `too_long` does, since the remedy is the same: a shorter prompt.
            f"This model's maximum context length is {self._spec.max_context_tokens} tokens, "
            f"and {error}",
            param=param,
            code="context_length_exceeded",
        )

    def _choice(
        self,
        order: WorkOrder,
        block_keys: list[int],
        body: Options,
        hidden: frozenset[int],
        context: Sequence[int],
    ) -> Choice:
        vocabulary = self._codec.vocabulary
        if body.skip_special_tokens is False:
            hidden = vocabulary.unnamed
        choice = Choice(order, block_keys, Detokenizer(vocabulary, hidden, context))
        if stops := body.stop_strings:
            choice.stops = StopStrings(stops, keep_match=bool(body.include_stop_str_in_output))
        return choice

    def _prepared(
        self,
        body: Options,
        tenant: Tenant,
        choices: list[Choice],
        echoes: list[str],
        grammar_param: str | None,
    ) -> PreparedRequest:
        reply = Reply(
            self._dispatcher,
            choices,
            tenant.usage,
            self._counts,
            choices_per_prompt=body.n or 1,
            max_unread_tokens=self._spec.api.max_unread_tokens if body.stream else None,
        )
        model = body.model or self._spec.served_name
        return PreparedRequest(reply, model, self._codec.vocabulary, echoes, grammar_param)


def _claim_choices(claim: Claim, body: Options, each_bytes: int) -> None:
    """Before the choices are built: each has its own copy of the prompt, grammar and biases."""
    spend_on_copies(size_bytes := each_bytes * (body.n or 1))
    claim.grow(size_bytes)


def _check_size(prompt_tokens: int, body: Options) -> None:
    if prompt_tokens * (body.n or 1) > MAX_REQUEST_TOKENS:
        message = f"the prompts times n have more than {MAX_REQUEST_TOKENS} tokens"
        raise RequestError(message, param="n" if body.n else "prompt")
