"""Several routers' copies of one bucket, which hear of each other late."""

import random

import pytest

from router.tenants.bucket import Bucket
from router.tenants.sharing import EXCHANGE_INTERVAL_S
from tests.router.tenants.test_tenant import Clock

PER_MINUTE, REQUEST_TOKENS, TICKS_PER_EXCHANGE = 60_000, 500, 5


class Routers:
    def __init__(self, count):
        self.clock, self.rng = Clock(), random.Random(0)
        self.buckets = {str(n): Bucket(PER_MINUTE, self.clock) for n in range(count)}
        self.posted = {}
        self.can_hear = True
        self.offer([1] * count, 0, 1)

    def offer(self, weights, requests_per_tick, seconds):
        """Returns the tokens that were let in. The routers exchange at different moments."""
        admitted, buckets = 0, list(self.buckets.values())
        for tick in range(round(seconds / EXCHANGE_INTERVAL_S * TICKS_PER_EXCHANGE)):
            self.clock.now_s += EXCHANGE_INTERVAL_S / TICKS_PER_EXCHANGE
            for bucket in self.rng.choices(buckets, weights, k=requests_per_tick):
                if not bucket.wait_s(REQUEST_TOKENS):
                    bucket.spend(REQUEST_TOKENS)
                    admitted += REQUEST_TOKENS
            for name, bucket in self.buckets.items():
                if self.can_hear and (tick + int(name)) % TICKS_PER_EXCHANGE == 0:
                    self.posted[name] = bucket.spending()
                    bucket.exchange({n: each for n, each in self.posted.items() if n != name})
        return admitted


@pytest.mark.parametrize("weights", [[1, 1], [9, 1], [1, 0], [5, 1, 1, 1]])
def test_the_limit_is_the_clusters_however_the_load_is_spread(weights):
    routers = Routers(len(weights))
    # The bucket is full at first, and then only the refill is left.
    assert routers.offer(weights, 40, 10) == pytest.approx(PER_MINUTE * 70 / 60, rel=0.1)
    assert routers.offer(weights, 2, 60) == pytest.approx(PER_MINUTE, rel=0.1)


def test_a_burst_on_every_router_at_once_takes_one_bucket():
    assert Routers(2).offer([1, 1], 1000, 0.05) == pytest.approx(PER_MINUTE, rel=0.02)


def test_routers_that_cannot_hear_each_other_take_equal_shares():
    routers = Routers(2)
    routers.can_hear = False
    assert routers.offer([1, 1], 2, 120) == pytest.approx(3 * PER_MINUTE, rel=0.02)


def test_a_new_router_does_not_start_with_a_full_bucket():
    routers = Routers(1)
    routers.offer([1], 40, 1)
    routers.buckets["1"] = Bucket(PER_MINUTE, routers.clock)
    routers.offer([1, 1], 0, 0.25)
    assert routers.offer([0, 1], 40, 5) < PER_MINUTE / 10
