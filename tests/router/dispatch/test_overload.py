"""When late requests count as sustained overload."""

from itertools import cycle, islice
from types import SimpleNamespace

from protocol.worker_pb2 import Load, StepCosts
from router.dispatch.overload import OverloadDetector
from router.placement.route import Route, Target
from router.settings import RouterSettings, SloSettings

LATE, ON_TIME = True, False
WORKER = SimpleNamespace(step_costs=StepCosts(step_s=0.01), report=Load(routers=1))


class Arrivals:
    def __init__(self):
        self.now_s = 0
        self._detector = OverloadDetector(RouterSettings(), SloSettings(), lambda: self.now_s)

    def refused(self, pattern, requests, gap_s=0.2):
        """Sends that many requests, which are late or on time in a repeating pattern."""
        refused = 0
        for is_late in islice(cycle(pattern), requests):
            self.now_s += gap_s
            route = Route(None, Target(WORKER, 0, 0, 1), 0, 0, 0, 0, misses_ttft=is_late)
            refused += self._detector.refuses(route, 0, "pools")
        return refused


def test_late_requests_are_refused_although_a_few_between_them_are_on_time():
    arrivals = Arrivals()
    assert arrivals.refused([LATE, LATE, LATE, ON_TIME], 28) == 0
    arrivals.refused([LATE, LATE, LATE, ON_TIME], 4)
    assert arrivals.refused([LATE, LATE, LATE, ON_TIME], 40) == 30


def test_nothing_is_refused_while_half_are_on_time():
    assert Arrivals().refused(10 * [LATE] + 10 * [ON_TIME], 400) == 0


def test_an_overload_that_is_long_over_does_not_count_against_a_burst():
    arrivals = Arrivals()
    assert arrivals.refused([LATE], 100) == 85
    arrivals.now_s += 60
    assert arrivals.refused([ON_TIME] + 100 * [LATE], 101, gap_s=0.001) == 0
