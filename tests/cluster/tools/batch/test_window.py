import pytest

from cluster.tools.batch.window import Window


def settle(window, slots, rounds=40):
    """Against a cluster where each request beyond `slots` queues. Returns each round's size."""
    sizes = []
    for _ in range(rounds):
        sizes.append(size := window.size)
        for place in range(size):
            window.note_reply(1, float(place >= slots), 0.05, size)
    return sizes


@pytest.mark.parametrize("slots", [16, 100, 1000])
def test_the_window_settles_just_above_what_the_cluster_can_run(slots):
    assert all(slots <= size <= 1.3 * slots for size in settle(Window(4096), slots)[-10:])


def test_the_window_follows_a_cluster_that_shrinks_and_grows_up_to_its_limit():
    window = Window(500)
    settle(window, 100)
    assert settle(window, 20)[-1] <= 26
    assert settle(window, 10_000, rounds=12)[-1] == 500


def test_requests_that_are_refused_together_halve_the_window_once():
    window = Window(64)
    settle(window, 1000)
    for _ in range(20):
        window.note_refusal(sent_s=1, now_s=2)
    assert window.size == 32
    window.note_refusal(sent_s=3, now_s=4)
    assert window.size == 16


def test_one_request_that_queued_early_on_does_not_slow_the_start():
    window = Window(4096)
    window.note_reply(1, 1, 0.05, window.size)
    assert settle(window, 10_000, rounds=5)[-1] > 300
