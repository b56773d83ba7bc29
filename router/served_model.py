"""One model as a router serves it: its tokeniser, template, caches, dispatcher and pools."""

import random
import time
from collections.abc import Iterable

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
from router.settings import RouterSpec, RoutingSpec
from router.tenants.tenant import Tenant
from router.text.codec import Codec


class ServedModel:
    """Build it on the event loop that is to run it, and then call `load`."""

    # These exist once the model has been loaded.
    codec: Codec
    preprocessor: Preprocessor
    tokenizer_digest: str

    def __init__(self, spec: RouterSpec, access: Access, routing: RoutingSpec) -> None:
        self.spec = spec
        self.name = spec.served_name
        self.counts = Counts()
        self.dispatcher = Dispatcher(spec, time.monotonic, random.Random())
        own = spec.model.name, spec.model.revision
        others = [e.model for e in routing.models if (e.model.name, e.model.revision) != own]
        self.connections = Connections(
            self.dispatcher, lambda address: RouterEnd(address, access), spec.model_key, others
        )
        self.catalog = Catalog(spec, self.dispatcher)
        self.is_loaded = False
        # Why the last attempt to load it failed.
        self.load_error = ""

    def load(self) -> None:
        """Reads the tokeniser and the template. It blocks, and any thread may call it."""
        self.codec = Codec.of(self.spec.model, self.spec.chat_template)
        self.preprocessor = Preprocessor(self.spec, self.codec, self.catalog)
        self.tokenizer_digest = tokenizer_digest(self.codec.tokenizer)
        self.dispatcher.fleet.tokenizers = Tokenizers(self.spec.model, self.tokenizer_digest)
        self.is_loaded, self.load_error = True, ""

    def update(self, spec: RouterSpec) -> None:
        """Takes the settings that can change while the router runs."""
        self.spec = spec
        self.dispatcher.update(spec)
        self.catalog.set_aliases(spec.api.model_aliases)
        self.catalog.configured_adapters = spec.adapters
        if self.is_loaded:
            self.preprocessor.caches.update(spec)

    def connect(self, addresses: Iterable[str]) -> None:
        """Without its tokeniser, a router could not tell which workers match it."""
        if self.is_loaded:
            self.connections.connect(addresses)

    @property
    def takes_requests(self) -> bool:
        """Whether it has a ready worker, or a request would wake it."""
        dispatcher = self.dispatcher
        return self.is_loaded and (dispatcher.fleet.ready_workers > 0 or dispatcher.waking.may_wake)

    def generate(
        self, request: ChatRequest | CompletionRequest, tenant: Tenant, claim: Claim
    ) -> Generation:
        """Returns the reply as a stream of deltas, which starts when it is first read.

        It blocks while it tokenises, so any thread may call it. The request's memory is counted
        in `claim`. Raises RequestError for a request that cannot be served.
        """
        prepared = self.preprocessor.prepare(request, tenant, claim)
        max_unread_tokens = self.spec.api.max_unread_tokens
        return Generation(prepared, tenant, self.dispatcher, self.counts, max_unread_tokens)

    async def close(self) -> None:
        await self.connections.close()
