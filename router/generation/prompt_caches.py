"""Gives each tenant, or group of tenants that share, a prompt cache of its own."""

from collections import Counter

from protocol.worker_pb2 import WorkOrder
from router.settings import RouterSpec
from router.text.prompt_cache import CacheScope, PromptCache


class PromptCaches:
    """The memory is divided too, or a tenant could time what another's prompts had pushed out."""

    def __init__(self, spec: RouterSpec) -> None:
        self._block_tokens = spec.block_tokens
        self._of_owner: dict[tuple[str, str], PromptCache] = {}
        self.update(spec)

    def update(self, spec: RouterSpec) -> None:
        """Divides the memory again. A cache keeps as many of its prompts as its new share holds."""
        owners = {
            each.name: ("group", each.cache_group) if each.cache_group else ("tenant", each.name)
            for each in spec.tenants
        } or {"": ("tenant", "")}
        share_bytes = int(spec.api.prompt_cache_mib * 2**20) // len(owners)
        caches = {}
        for owner, tenant_count in Counter(owners.values()).items():
            cache = caches[owner] = self._of_owner.get(owner) or PromptCache(0)
            cache.resize(tenant_count * share_bytes)
        self._of_owner = caches
        self._of_tenant = {name: caches[owner] for name, owner in owners.items()}

    def scope(self, order: WorkOrder) -> CacheScope | None:
        # The tenant may have been removed since its request came.
        cache = self._of_tenant.get(order.tenant)
        if cache is None or not cache.capacity_bytes:
            return None
        return CacheScope(cache, order.cache_salt, order.adapter, self._block_tokens)
