"""Turns a prompt and a request's options into the work orders that stand for them."""

import random
from array import array
from collections.abc import Sequence

from xxhash import xxh3_64_intdigest

from protocol import worker_pb2 as pb
from protocol.errors import RequestError
from router.dispatch.refusals import too_long
from router.generation.catalog import Catalog
from router.generation.options import Options
from router.generation.sampling_defaults import Recommended, SamplingDefaults
from router.settings import RouterSpec
from router.tenants.tenant import Tenant
from router.text.allowance import spend_on_ids
from router.text.codec import Codec


class OrderBuilder:
    def __init__(
        self, codec: Codec, catalog: Catalog, spec: RouterSpec, rng: random.Random
    ) -> None:
        self.defaults = SamplingDefaults(Recommended.read(spec), catalog)
        self._codec = codec
        self._catalog = catalog
        self._vocab_size = codec.vocabulary.size
        self._max_context_tokens = spec.max_context_tokens
        self._rng = rng

    def shared(self, request: Options, tenant: Tenant, top_logprobs: int | None) -> pb.WorkOrder:
        """What all of a request's orders have in common. It fills in the request's defaults."""
        self.defaults.fill_in(request)
        self.check_vocabulary(request.stop_token_ids or [], "stop_token_ids")
        self.check_vocabulary(list(request.logit_bias or {}), "logit_bias")
        eos_token_ids = () if request.ignore_eos else self._codec.eos_token_ids
        sampling = pb.Sampling(
            temperature=1 if request.temperature is None else request.temperature,
            top_p=request.top_p,
            # No probability mass still leaves the likeliest token.
            top_k=1 if request.top_p == 0 else min(max(0, request.top_k or 0), self._vocab_size),
            min_p=request.min_p,
            seeded=request.seed is not None,
            min_tokens=request.min_tokens,
            stop_token_ids=[*eos_token_ids, *(request.stop_token_ids or [])],
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            repetition_penalty=None
            if request.repetition_penalty == 1
            else request.repetition_penalty,
            logit_bias=request.logit_bias,
            top_logprobs=top_logprobs,
        )
        return pb.WorkOrder(
            sampling=sampling,
            adapter=self._catalog.adapter(request.model),
            tenant=tenant.name,
            cache_salt=tenant.cache_salt(request.cache_salt),
            priority=tenant.priority(request.priority),
        )

    def for_prompt(
        self, shared: pb.WorkOrder, request: Options, tokens: "array[int]", max_tokens: int
    ) -> list[pb.WorkOrder]:
        """One for each of `n`. A `max_tokens` of 0 stands for the model's default, if it has one,
        and otherwise for whatever there is room for."""
        if not tokens:
            raise RequestError("the prompt is empty", param="prompt")
        room_tokens = self._max_context_tokens - len(tokens)
        if max(1, max_tokens) > room_tokens:
            raise too_long(len(tokens), max_tokens, self._max_context_tokens)
        if (request.min_tokens or 0) > (max_tokens or room_tokens):
            raise RequestError("min_tokens is above max_tokens", param="min_tokens")
        if not max_tokens and self.defaults.max_tokens:
            max_tokens = min(max(self.defaults.max_tokens, request.min_tokens or 0), room_tokens)
        if self._codec.vocabulary.has_tokens_beyond:
            self.check_vocabulary(tokens, "prompt")
        packed_tokens = tokens.tobytes()
        # Chosen here, so that every worker that serves the request draws the same tokens.
        seed = self._rng.getrandbits(64) if request.seed is None else request.seed % (1 << 64)
        orders = []
        for index in range(request.n or 1):
            order = pb.WorkOrder(packed_tokens=packed_tokens, prompt_tokens=len(tokens))
            order.MergeFrom(shared)
            order.sampling.max_tokens = max_tokens
            # Hashed, or the second choice of seed 1 would be the first of seed 2.
            order.sampling.seed = xxh3_64_intdigest(b"%d" % index, seed=seed) if index else seed
            orders.append(order)
        return orders

    def check_vocabulary(self, tokens: Sequence[int], param: str) -> None:
        spend_on_ids(len(tokens))
        if tokens and (highest := max(tokens)) >= self._vocab_size:
            message = f"token {highest} is outside the vocabulary of {self._vocab_size}"
            raise RequestError(message, param=param)
