"""Finding a prefix in a group that is too large to ask every member."""

import random

from protocol import worker_pb2 as pb
from protocol.block_keys import block_keys, root_key
from router.fleet.fleet import Fleet

WORKERS = 200


def keys_of(seed, blocks=100, after=()):
    parent = after[-1] if after else root_key()
    return [*after, *block_keys(random.Random(seed).choices(range(999), k=blocks), 1, parent)]


def join(fleet, name, keys=(), host_keys=()):
    snapshot = pb.Snapshot(keys=keys, host_keys=host_keys)
    frame = pb.Frame(hello=pb.Hello(worker_id=str(name)), snapshot=snapshot)
    worker = fleet.add(frame, lambda _: None)
    fleet.update(worker, frame)
    return worker


def large_fleet(keys=()):
    fleet = Fleet(lambda: 0)
    return fleet, [join(fleet, number, keys) for number in range(WORKERS)]


def deepest(fleet, keys):
    (group,) = fleet.groups.values()
    return group.deepest_holders(keys, random.Random(0))


def test_the_one_holder_of_a_history_is_found_behind_a_prompt_that_all_have():
    system = keys_of("system")
    fleet, workers = large_fleet(system)
    for seed, worker in enumerate(workers):
        worker.index.apply(pb.BlockEvent(stored=keys_of(seed, after=system)))
    for seed, worker in enumerate(workers):
        assert deepest(fleet, keys_of("next", after=keys_of(seed, after=system))) == (200, [worker])
    blocks, holders = deepest(fleet, keys_of("new", after=system))
    assert blocks == len(system)
    assert 1 < len(holders) < WORKERS / 4


def test_a_common_prefix_with_no_landmark_is_found_all_the_same():
    keys = [1, 2, 3]
    fleet, _ = large_fleet(keys)
    assert deepest(fleet, [*keys, 4])[0] == 3


def test_a_worker_that_is_stuck_is_no_holder():
    fleet, _ = large_fleet()
    worker = join(fleet, "holder", keys := keys_of(0))
    fleet.update(worker, pb.Frame(load=pb.Load(state=pb.Load.STUCK)))
    assert deepest(fleet, keys) == (0, [])


def test_deeper_holders_that_are_of_no_use_hide_no_other():
    fleet, _ = large_fleet()
    keys = keys_of(0)
    holder = join(fleet, "holder", keys[:70])
    fleet.update(join(fleet, "stuck", keys), pb.Frame(load=pb.Load(state=pb.Load.STUCK)))
    join(fleet, "end alone", host_keys=keys[60:])
    assert deepest(fleet, keys) == (70, [holder])


def test_holders_follow_every_kind_of_change():
    rng, keys = random.Random(0), keys_of(0)
    fleet, workers = large_fleet()
    # Few enough that all holders are asked.
    workers, expected = workers[:6], {}
    for turn in range(500):
        at = rng.randrange(len(workers))
        index = workers[at].index
        match rng.randrange(8):
            case 0:
                index.apply(pb.BlockEvent(stored=keys, host_removed=keys))
            case 1:
                index.apply(pb.BlockEvent(removed=keys, host_stored=keys))
            case 2 | 3:
                index.apply(pb.BlockEvent(removed=keys))
            case 4:
                expected[at] = index.expect(keys)
            case 5:
                index.retract(expected.pop(at, set()))
            case 6:
                index.restore(pb.Snapshot(keys=rng.choice([keys, []])))
            case 7:
                fleet.remove(workers[at])
                workers[at] = join(fleet, f"new {turn}", host_keys=rng.choice([keys, []]))
        holders = {w for w in workers if keys[0] in w.index.keys or keys[0] in w.index.host_keys}
        (group,) = fleet.groups.values()
        assert set().union(*group._sparse_index.holders_by_depth(keys)) == holders, turn
        assert set(deepest(fleet, keys)[1]) == holders, turn
