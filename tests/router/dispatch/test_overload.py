"""When late requests count as sustained overload."""

from itertools import count
from types import SimpleNamespace

import pytest

from protocol.worker_pb2 import Load, StepCosts
from router.dispatch.overload import OverloadDetector
from router.placement.route import Route, Target
from router.settings import RouterSettings, SloSettings

WORKER = SimpleNamespace(step_costs=StepCosts(step_s=0.01), report=Load(routers=1))


@pytest.mark.parametrize(("hold_s", "first_refused"), [(0, None), (1, 20)])
def test_only_a_request_that_can_start_now_shows_that_there_is_no_overload(hold_s, first_refused):
    detector = OverloadDetector(RouterSettings(), SloSettings(), count(step=0.2).__next__)
    late = [number % 4 != 3 for number in range(40)]
    routes = [Route(None, Target(WORKER, 0, 0, 1), 0, 0, 0, 0, misses_tpot=each) for each in late]
    refused = [n for n, route in enumerate(routes) if detector.refuses(route, hold_s, "pools")]
    assert refused == ([n for n in range(first_refused, 40) if late[n]] if first_refused else [])
