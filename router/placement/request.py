"""What placement must know of a request."""

from collections.abc import Collection, Sequence

from msgspec import Struct

from protocol.worker_pb2 import FEATURE_LOCAL_ADAPTERS, Feature
from router.fleet.group import Group


class PlacementRequest(Struct, frozen=True):
    # The prompt, and whatever has been generated.
    tokens: int
    # The context that its decode worker must have.
    context_tokens: int
    # The hashes of the blocks that it could reuse from a prefix cache.
    keys: Sequence[int]
    # How many more tokens it is likely to generate; exactly 1 only if that is certain.
    reply_tokens: float
    features: Collection[Feature] = ()
    adapter: str = ""
    # The model's name and revision, once a token has been drawn from it.
    model: tuple[str, str] | None = None
    # The ids of workers that it must not go to.
    avoid: Collection[str] = ()
    may_split: bool = True
    # Whether it must leave some of a worker's room to other tenants.
    leaves_reserve: bool = False

    def stays_local(self, features: Collection[Feature]) -> bool:
        """Whether workers with these features would transfer none of its KV."""
        return bool(self.adapter) and FEATURE_LOCAL_ADAPTERS in features

    def is_met_by(self, group: Group) -> bool:
        """Whether its workers could compute the prompt, at least."""
        hello = group.hello
        return (
            self.tokens < hello.max_context_tokens
            and group.features.issuperset(self.features)
            and (not self.adapter or self.adapter in group.adapters)
            and self.model in (None, (hello.layout.model, hello.layout.revision))
        )
