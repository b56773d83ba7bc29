"""Validates, renders and tokenises a request. It blocks, and any thread may call it."""

import random
from array import array
from collections.abc import Sequence

from msgspec import Struct

from protocol.errors import RequestError
from protocol.order_size import TOKEN_MEMORY_BYTES, order_memory_bytes
from protocol.worker_pb2 import WorkOrder
from router.dispatch.refusals import too_long
from router.generation.budget import Claim
from router.generation.catalog import Catalog
from router.generation.chat_prompts import ChatPrompts
from router.generation.choice import Choice
from router.generation.grammars import read_constraint
from router.generation.options import Options
from router.generation.orders import OrderBuilder
from router.generation.prompt_caches import PromptCaches
from router.generation.request import ChatRequest, CompletionRequest
from router.generation.retention import retentions
from router.settings import RouterSpec
from router.tenants.tenant import Tenant
from router.text.allowance import spend_on_copies
from router.text.codec import Codec, TooManyTokens, TooMuchText
from router.text.detokenizer import Detokenizer
from router.text.prompt_cache import Prompt
from router.text.reply_parser import ReplyParser, ReplyShape
from router.text.stop_strings import StopStrings
from router.text.vocabulary import Vocabulary

# Over all of a request's choices, each of which has a copy of its prompt.
MAX_REQUEST_TOKENS = 8 << 20
# For a text that is only counted, or cut down, and so may be longer than the context.
MAX_TOKENIZED_TOKENS = 1 << 18
# Enough of a prompt to tell whether its continuation starts with a space.
_CONTEXT_TOKENS = 8
# A choice's echo is held as its text, and again in the encoded reply.
_ECHO_COPIES = 2


class PreparedRequest(Struct, frozen=True):
    """A request as work orders, with what is needed to write its reply."""

    # Those of each prompt stand together.
    choices: list[Choice]
    choices_per_prompt: int
    streamed: bool
    # The name by which the client asked for it.
    model: str
    vocabulary: Vocabulary
    # With `echo`, the text of each prompt.
    echoes: list[str]
    # The parameter that asked for a grammar, for errors to name.
    grammar_param: str | None
    # The parameter that asked to keep the prompt cached, likewise.
    retention_param: str | None = None


class Preprocessor:
    def __init__(self, spec: RouterSpec, codec: Codec, catalog: Catalog) -> None:
        self.chat_prompts = ChatPrompts(codec, catalog, spec.api)
        self.orders = OrderBuilder(codec, catalog, spec, random.Random())
        self.max_tokenized_tokens = max(MAX_TOKENIZED_TOKENS, spec.max_context_tokens)
        self.caches = PromptCaches(spec)
        self._spec = spec
        self._codec = codec

    def prepare(
        self, request: ChatRequest | CompletionRequest, tenant: Tenant, claim: Claim
    ) -> PreparedRequest:
        if isinstance(request, ChatRequest):
            return self._chat(request, tenant, claim)
        return self._completion(request, tenant, claim)

    def _chat(self, request: ChatRequest, tenant: Tenant, claim: Claim) -> PreparedRequest:
        top_logprobs = (request.top_logprobs or 0) if request.logprobs else None
        shared = self.orders.shared(request, tenant, top_logprobs)
        if type(request.prompt_logprobs) is int:
            _score_prompt(shared, request.prompt_logprobs)
        max_tokens = request.max_tokens or 0
        wish, scope = request.cache_wish(), self.caches.scope(shared)
        limit_tokens = self._limit_tokens(request)

        def count_tokens(text: str) -> int:
            encoded = self._codec.encode(text, limit_tokens, scope, add_special_tokens=False)
            return len(encoded.tokens)

        try:
            prompt, text, rules = self.chat_prompts.build(request, limit_tokens, scope)
            if wish is not None:
                shared.retentions.extend(
                    retentions(wish, tenant.retention_share, text, count_tokens)
                )
        except TooManyTokens as error:
            raise self._too_long(error, max_tokens) from None
        except TooMuchText as error:
            raise self._too_much_text(error, "messages") from None
        if rules.grammar is not None:
            shared.grammar.CopyFrom(rules.grammar)
        tokens, keys = self._truncated(prompt, request, max_tokens)
        if request.stops_at_context_end:
            max_tokens = max(0, min(max_tokens, self._spec.max_context_tokens - len(tokens)))
        _check_size(len(tokens), request)
        _claim_choices(
            claim, request, order_memory_bytes(shared) + TOKEN_MEMORY_BYTES * len(tokens)
        )
        shape = rules.shape
        hidden = self.chat_prompts.hidden_from_parser if shape else self._codec.vocabulary.hidden
        context = tokens[-_CONTEXT_TOKENS:] if request.continue_final_message else []
        choices = [
            self._choice(order, keys, request, hidden, context, shape=shape)
            for order in self.orders.for_prompt(shared, request, tokens, max_tokens)
        ]
        return self._prepared(
            request, choices, [], rules.grammar_param, wish.param if wish else None
        )

    def _completion(
        self, request: CompletionRequest, tenant: Tenant, claim: Claim
    ) -> PreparedRequest:
        shared = self.orders.shared(request, tenant, request.logprobs)
        shared.sampling.prompt_logprobs = bool(request.echo) and request.logprobs is not None
        if type(request.prompt_logprobs) is int:
            _score_prompt(shared, request.prompt_logprobs)
        if (constraint := read_constraint(request)) is not None:
            shared.grammar.CopyFrom(constraint.grammar())
        choices: list[Choice] = []
        prompts, total_tokens = request.prompts(), 0
        # For all prompts at once, so that a request with no room is refused before any work.
        _claim_choices(claim, request, len(prompts) * order_memory_bytes(shared))
        echoes: list[str] = []
        for prompt in prompts:
            whole = self._encode(prompt, request, shared)
            tokens, keys = self._truncated(whole, request, request.max_tokens or 0)
            _check_size(total_tokens := total_tokens + len(tokens), request)
            echo = ""
            if request.echo:
                is_as_sent = isinstance(prompt, str) and len(tokens) == len(whole.tokens)
                echoes.append(echo := str(prompt) if is_as_sent else self._decode(tokens, request))
            _claim_choices(
                claim, request, TOKEN_MEMORY_BYTES * len(tokens) + _ECHO_COPIES * len(echo)
            )
            max_tokens = self._completion_tokens(request, len(tokens))
            hidden, context = self._codec.vocabulary.hidden, tokens[-_CONTEXT_TOKENS:]
            choices += [
                self._choice(
                    order, keys, request, hidden, context, is_silent=request.max_tokens == 0
                )
                for order in self.orders.for_prompt(shared, request, tokens, max_tokens)
            ]
        return self._prepared(request, choices, echoes, constraint.param if constraint else None)

    def _encode(
        self, prompt: str | list[int], request: CompletionRequest, shared: WorkOrder
    ) -> Prompt:
        if not isinstance(prompt, str):
            self.orders.check_vocabulary(prompt, "prompt")
            return Prompt(array("I", prompt), [])
        special, scope = request.add_special_tokens is not False, self.caches.scope(shared)
        try:
            return self._codec.encode(
                prompt, self._limit_tokens(request), scope, add_special_tokens=special
            )
        except TooManyTokens as error:
            raise self._too_long(error, request.max_tokens or 0) from None
        except TooMuchText as error:
            raise self._too_much_text(error, "prompt") from None

    def _decode(self, tokens: "array[int]", request: CompletionRequest) -> str:
        skip_special = request.skip_special_tokens is not False
        return self._codec.vocabulary.decode(tokens.tolist(), skip_special=skip_special)

    def _completion_tokens(self, request: CompletionRequest, prompt_tokens: int) -> int:
        if request.max_tokens is not None:
            return max(1, request.max_tokens)
        room_tokens = max(0, self._spec.max_context_tokens - prompt_tokens)
        return min(max(request.default_max_tokens, request.min_tokens or 0), room_tokens)

    def _limit_tokens(self, request: Options) -> int:
        truncates = request.truncate_prompt_tokens
        return self.max_tokenized_tokens if truncates else self._spec.max_context_tokens

    def _truncated(self, prompt: Prompt, request: Options, max_tokens: int) -> Prompt:
        if not (kept_tokens := request.truncate_prompt_tokens):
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
        request: Options,
        hidden: frozenset[int],
        context: Sequence[int],
        *,
        shape: ReplyShape | None = None,
        is_silent: bool = False,
    ) -> Choice:
        vocabulary = self._codec.vocabulary
        if request.skip_special_tokens is False:
            hidden = vocabulary.unnamed
        stops = None
        if stop_strings := request.stop_strings:
            stops = StopStrings(stop_strings, keep_match=bool(request.include_stop_str_in_output))
        detokenizer = Detokenizer(vocabulary, hidden, context)
        parser = ReplyParser(shape) if shape else None
        return Choice(order, block_keys, detokenizer, stops, parser, is_silent=is_silent)

    def _prepared(
        self,
        request: Options,
        choices: list[Choice],
        echoes: list[str],
        grammar_param: str | None,
        retention_param: str | None = None,
    ) -> PreparedRequest:
        return PreparedRequest(
            choices=choices,
            choices_per_prompt=request.n or 1,
            streamed=bool(request.stream),
            model=request.model or self._spec.served_name,
            vocabulary=self._codec.vocabulary,
            echoes=echoes,
            grammar_param=grammar_param,
            retention_param=retention_param,
        )


def _score_prompt(order: WorkOrder, top_count: int) -> None:
    """An order has one number of alternatives, for both the prompt's tokens and the reply's."""
    order.sampling.prompt_logprobs = True
    order.sampling.top_logprobs = max(order.sampling.top_logprobs, top_count)


def _claim_choices(claim: Claim, request: Options, each_bytes: int) -> None:
    """Before the choices are built: each has its own copy of the prompt, grammar and biases."""
    spend_on_copies(size_bytes := each_bytes * (request.n or 1))
    claim.grow(size_bytes)


def _check_size(prompt_tokens: int, request: Options) -> None:
    if prompt_tokens * (request.n or 1) > MAX_REQUEST_TOKENS:
        message = f"the prompts times n have more than {MAX_REQUEST_TOKENS} tokens"
        raise RequestError(message, param="n" if request.n else "prompt")
