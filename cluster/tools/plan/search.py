"""The layouts that a number of GPUs could be put in."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

from msgspec.structs import replace

from cluster.config.profiles import read_profile
from cluster.config.schema import Config
from cluster.tools.plan.layout import Layout
from worker.engines.sim.profile import Profile
from worker.settings import PoolSettings, RoleName

# Of more ratios than this, evenly spaced ones are tried first, and then those near the best.
_FIRST_RATIOS = 8


@dataclass(frozen=True)
class Family:
    """Layouts that differ only in their number of prefill workers."""

    config: Config
    # None for aggregated serving alone.
    prefill: PoolSettings | None
    decode: PoolSettings
    link_gb_per_s: float
    gpus: int
    # By role.
    estimates: Mapping[str, Profile] = field(default_factory=dict)

    def layout(self, prefill_workers: int) -> Layout:
        prefill_gpus = prefill_workers * self._gpus_per_worker(self.prefill) if self.prefill else 0
        decode_workers = int((self.gpus - prefill_gpus) // self._gpus_per_worker(self.decode))
        pools = {
            name: replace(pool, min_replicas=count, max_replicas=None)
            for name, pool, count in (
                ("prefill", self.prefill, prefill_workers),
                ("decode", self.decode, decode_workers),
            )
            if pool and count
        }
        return Layout(replace(self.config, pools=pools), self.link_gb_per_s, self.estimates)

    def prefill_counts(self) -> range:
        """From none, which is aggregated serving, to as many as leave one decode worker."""
        spare_gpus = self.gpus - self._gpus_per_worker(self.decode)
        if spare_gpus < 0:
            return range(0)
        if self.prefill is None or self.config.router.split == "never":
            return range(1)
        return range(int(spare_gpus // self._gpus_per_worker(self.prefill)) + 1)

    def first_counts(self) -> list[int]:
        counts = self.prefill_counts()
        return list(counts[:: max(1, -(-len(counts) // _FIRST_RATIOS))])

    def _gpus_per_worker(self, pool: PoolSettings) -> float:
        name = pool.profile or self.config.sim.profile
        return read_profile(name).gpus_per_worker if name else pool.parallel_gpus


def role_template(config: Config, role: RoleName) -> PoolSettings:
    """In a search each role has one pool, like its configured one with the longest context."""
    own = [pool for pool in config.pools.values() if pool.role == role]
    longest = max(own or config.pools.values(), key=lambda p: p.max_context_tokens or math.inf)
    return replace(longest, role=role)


def families(
    config: Config, gpus: int, profiles: Sequence[str], links_gb_per_s: Sequence[float]
) -> Iterator[Family]:
    def pools(role: RoleName) -> list[PoolSettings]:
        pool = role_template(config, role)
        return [replace(pool, profile=name) for name in profiles] or [pool]

    for prefill, decode, link in product(pools("prefill"), pools("decode"), links_gb_per_s):
        yield Family(config, prefill, decode, link, gpus)


def counts_between(best: int, tried: Sequence[int], possible: range) -> list[int]:
    """Half-way from the best count so far to each of its neighbours."""
    below = max((each for each in tried if each < best), default=possible.start - 1)
    above = min((each for each in tried if each > best), default=possible.stop)
    return sorted({(below + best + 1) // 2, (best + above) // 2} - {best})
