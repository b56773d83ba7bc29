from protocol.worker_pb2 import BlockEvent, Snapshot
from router.fleet.prefix_index import PrefixIndex


def test_it_follows_events_and_asks_once_for_a_snapshot_after_a_gap():
    index = PrefixIndex()
    index.restore(Snapshot(next_event=5, keys=[1, 2]))
    assert index.apply(BlockEvent(number=5, stored=[3, 4]))
    assert index.apply(BlockEvent(number=6, removed=[4]))
    assert [index.cached_blocks(keys) for keys in ([1, 2, 3, 4, 5], [1, 9], [9], [])] == [
        3,
        1,
        0,
        0,
    ]
    assert [index.apply(BlockEvent(number=number)) for number in (8, 9)] == [False, True]
    index.restore(Snapshot(next_event=10, keys=[1]))
    assert index.cached_blocks([1, 2, 3]) == 1
    assert not index.apply(BlockEvent(number=11))


def test_expected_blocks_count_until_they_are_retracted_unless_an_event_confirms_them():
    index = PrefixIndex()
    index.restore(Snapshot(keys=[1]))
    expected = index.expect([1, 2, 3, 4])
    index.apply(BlockEvent(stored=[2]))
    keys = [1, 2, 3, 4, 5]
    assert (index.cached_blocks(keys), index.stored_blocks(keys, 4)) == (4, 2)
    index.restore(Snapshot(keys=[1, 2, 3]))
    assert (index.cached_blocks(keys), index.stored_blocks(keys, 4)) == (4, 3)
    index.retract(expected)
    assert list(index.keys) == [1, 2, 3]


def test_a_guess_never_changes_the_count():
    keys = [1, 2, 3, 4]
    for cached in range(len(keys) + 1):
        index = PrefixIndex()
        index.restore(Snapshot(keys=keys[:cached]))
        assert {index.cached_blocks(keys, guess) for guess in range(len(keys) + 1)} == {cached}
