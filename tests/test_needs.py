"""`make test-unit` selects by markers, which follow from the helpers that a test uses."""

import pytest

from tests.support import cluster, smollm
from tests.support.needs import needs_of


@pytest.mark.parametrize(
    ("helper", "marker"),
    [(cluster.one_cluster_at_a_time, "cluster"), (smollm.smollm_folder, "model")],
)
def test_a_helper_fails_a_test_that_reaches_it_unmarked(helper, marker):
    with pytest.raises(AssertionError, match=f"@pytest.mark.{marker}"), helper():
        pass


def use_both():
    return cluster.one_cluster_at_a_time(), lambda: smollm.smollm_folder()


def through_another_function():
    return use_both()


@pytest.mark.parametrize(
    ("function", "needs"),
    [
        (cluster.run_cluster, {"cluster"}),
        (through_another_function, {"cluster", "model"}),
        (cluster.free_port, set()),
    ],
)
def test_needs_are_found_through_other_test_code(function, needs):
    assert needs_of(function) == needs
