"""Gives each tenant, or group of tenants that share, a prompt cache of its own."""

from collections import Counter

from protocol.worker_pb2 import WorkOrder
from router.settings import RouterSpec
from router.text.prompt_cache import CacheScope, PromptCache


class PromptCaches:
    """The memory is divided too, or a tenant could time what another's prompts had pushed out."""

    def __init__(self, spec: RouterSpec) -> None:
        owners = {
            each.name: ("group", each.cache_group) if each.cache_group else ("tenant", each.name)
            for each in spec.tenants
        } or {"": ("tenant", "")}
        share_bytes = int(spec.api.prompt_cache_mib * 2**20) // len(owners)
        tenant_counts = Counter(owners.values())
        caches = {owner: PromptCache(n * share_bytes) for owner, n in tenant_counts.items()}
        self._of_tenant = {name: caches[owner] for name, owner in owners.items()}
        self._block_tokens = spec.block_tokens

    def scope(self, order: WorkOrder) -> CacheScope | None:
        cache = self._of_tenant[order.tenant]
        if not cache.capacity_bytes:
            return None
        return CacheScope(cache, order.cache_salt, order.adapter, self._block_tokens)
