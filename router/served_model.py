"""One model as a router serves it: its tokeniser, template, caches, dispatcher and pools."""

import random
import time

from protocol.model import tokenizer_digest
from protocol.rpc import Access
from protocol.stream import RouterEnd
from router.dispatch.dispatcher import Dispatcher
from router.fleet.connections import Connections
from router.fleet.tokenizers import Tokenizers
from router.generation.budget import Claim
from router.generation.catalog import Catalog
from router.generation.generation import Generation
from router.generation.preprocessor import Preprocessor
from router.generation.request import ChatRequest, CompletionRequest
from router.observability.metrics.counts import Counts
from router.settings import RouterSpec
from router.tenants.tenant import Tenant
from router.text.codec import Codec


class ServedModel:
    """Build it on the event loop that is to run it."""

    def __init__(self, spec: RouterSpec, access: Access, counts: Counts) -> None:
        self.spec = spec
        self.codec = Codec.of(spec.model, spec.chat_template)
        tokenizers = Tokenizers(spec.model, tokenizer_digest(self.codec.tokenizer))
        self.dispatcher = Dispatcher(spec, time.monotonic, random.Random(), tokenizers=tokenizers)
        self.connections = Connections(self.dispatcher, lambda address: RouterEnd(address, access))
        self.catalog = Catalog(spec, self.dispatcher)
        self.preprocessor = Preprocessor(spec, self.codec, self.catalog)
        self._counts = counts

    def generate(
        self, request: ChatRequest | CompletionRequest, tenant: Tenant, claim: Claim
    ) -> Generation:
        """Returns the reply as a stream of deltas, which starts when it is first read.

        It blocks while it tokenises, so any thread may call it. The request's memory is counted
        in `claim`. Raises RequestError for a request that cannot be served.
        """
        prepared = self.preprocessor.prepare(request, tenant, claim)
        max_unread_tokens = self.spec.api.max_unread_tokens
        return Generation(prepared, tenant, self.dispatcher, self._counts, max_unread_tokens)

    async def close(self) -> None:
        await self.connections.close()
