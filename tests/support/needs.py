"""Marks the tests that need a cluster or a model, which `make test-unit` leaves out.

A test gets the marker when its code or its fixtures name one of the helpers in `_HELPERS`, directly
or through other test code. The helpers fail a test that reaches them without the marker, so a need
that cannot be seen in the code has to be declared with `@pytest.mark.cluster` or `.model`.
"""

import inspect
from functools import cache
from types import CodeType

_HELPERS = {
    "one_cluster_at_a_time": "cluster",
    "smollm_folder": "model",
    "save_tiny_model": "model",
}
_running_test = None


def require_marker(name):
    """Outside a test there is nothing to check: benchmarks use the helpers too, without pytest."""
    if _running_test is not None and not _running_test.get_closest_marker(name):
        raise AssertionError(f"This test needs a {name}. Mark it with @pytest.mark.{name}.")


def pytest_itemcollected(item):
    # pytest has no public way to list the fixtures of a test before it runs.
    fixtures = [definitions[-1] for definitions in item._fixtureinfo.name2fixturedefs.values()]
    needs = {need for fixture in fixtures for need in needs_of(fixture.func)}
    # A fixture that marks some of its parameters has said which of them have the need.
    for parameter in (each for fixture in fixtures for each in fixture.params or ()):
        needs -= {mark.name for mark in getattr(parameter, "marks", ())}
    for name in needs | needs_of(item.function):
        item.add_marker(name)


def pytest_runtest_protocol(item):
    global _running_test
    _running_test = item


@cache
def needs_of(function):
    needs, seen, unread = set(), set(), [function]
    while unread:
        value = unread.pop()
        if not (inspect.isclass(value) or inspect.isroutine(value)) or id(value) in seen:
            continue
        seen.add(id(value))
        if not (getattr(value, "__module__", None) or "").startswith("tests."):
            continue
        if inspect.isclass(value):
            unread += [*value.__bases__, *vars(value).values()]
        elif code := getattr(value := inspect.unwrap(value), "__code__", None):
            for name in _names_in(code):
                needs |= {_HELPERS[name]} if name in _HELPERS else set()
                unread.append(value.__globals__.get(name))
    return frozenset(needs)


def _names_in(code):
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
