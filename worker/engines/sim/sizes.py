"""How much KV a simulated worker has."""

from protocol.block_keys import blocks_for
from worker.engines.paged.shared_prefixes import PrefixSharing
from worker.settings import EngineSpec

_DEFAULT_KV_CACHE_TOKENS = 1 << 20
# An 8B model's, for a timing that states none.
_DEFAULT_TOKEN_BYTES = 128 << 10


def pool_blocks(spec: EngineSpec) -> int:
    default_tokens = spec.profile.kv_cache_tokens if spec.profile else _DEFAULT_KV_CACHE_TOKENS
    return blocks_for(spec.pool.kv_cache_tokens or default_tokens, spec.block_tokens)


def token_bytes(spec: EngineSpec) -> int:
    """What a token's KV would take on the worker that is simulated."""
    return spec.profile.kv_bytes_per_token if spec.profile else _DEFAULT_TOKEN_BYTES


def prefix_sharing(spec: EngineSpec) -> PrefixSharing | None:
    return PrefixSharing(spec.block_tokens) if spec.timing.shares_prefixes else None
