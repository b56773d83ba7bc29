"""A router's own preprocessing and parsing, with a given reply in place of any worker."""

import random
import sys
import time
from typing import Any

from router.api.openai.bodies import ChatBody
from router.api.openai.formats import ChatFormat
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.request_state import RequestState
from router.generation.budget import Budget, Claim
from router.generation.catalog import Catalog
from router.generation.generation import Generation
from router.generation.options import Json
from router.generation.preprocessor import Preprocessor
from router.observability.metrics.counts import Counts
from router.settings import RouterSpec
from router.tenants.directory import Directory
from router.text.chat_template import Conversation
from router.text.codec import Codec
from router.text.control_tokens import without_separators
from router.text.prompt_cache import Prompt


class OfflineRouter:
    def __init__(self, spec: RouterSpec) -> None:
        self._codec = _RecordingCodec.of(spec.model, spec.chat_template)
        self._dispatcher = _ScriptedDispatcher(spec, time.monotonic, random.Random())
        self._preprocessor = Preprocessor(spec, self._codec, Catalog(spec, self._dispatcher))
        self.chat_prompts = self._preprocessor.chat_prompts

    async def answer(self, body: ChatBody, reply: str) -> tuple[str, Json]:
        """The prompt's text, and the message that a client would get if the model wrote `reply`.

        Raises RequestError as the API would.
        """
        # The body may have been meant for a cluster that knows the model by another name.
        body.model, body.stream = None, False
        tenant = Directory((), {}, time.monotonic).tenants[0]
        with Claim(Budget("the request", sys.maxsize), tenant.name) as claim:
            prepared = self._preprocessor.prepare(body, tenant, claim)
        self._dispatcher.tokens = self._codec.tokenizer.encode(reply, add_special_tokens=False).ids
        with Generation(prepared, tenant, self._dispatcher, Counts(), sys.maxsize) as generation:
            response = ChatFormat(generation, body).whole(await anext(generation))
        return self._codec.prompt_text, response["choices"][0]["message"]


class _RecordingCodec(Codec):
    prompt_text = ""

    def encode_chat(self, conversation: Conversation, *args: Any, **kw: Any) -> tuple[Prompt, str]:
        prompt, text = super().encode_chat(conversation, *args, **kw)
        self.prompt_text = without_separators(text)
        return prompt, text


class _ScriptedDispatcher(Dispatcher):
    """Answers every order with the same tokens, up to the first that would stop a worker."""

    tokens: list[int]

    def submit(self, request: RequestState) -> None:
        self._is_cancelled = False
        for token in self.tokens:
            request.listener.on_token(token, None)
            if self._is_cancelled:
                return
            if token in request.template.sampling.stop_token_ids:
                break
        request.listener.on_finish("stop")

    def cancel(self, request: RequestState) -> None:
        self._is_cancelled = True
