from itertools import count, islice

import pytest

from worker.engines.paged.runner import Chunk, StepWork
from worker.engines.paged.shared_prefixes import PrefixSharing, Reader

SHARING = PrefixSharing(block_tokens=32)
_FREE_BLOCKS = count()


def blocks_for(tokens):
    return list(islice(_FREE_BLOCKS, tokens // 32))


def readers_after(prefix, number, tokens=1):
    start = 32 * len(prefix) + 200
    return [Reader(prefix + blocks_for(1024), start, tokens, tokens > 4) for _ in range(number)]


@pytest.mark.parametrize(
    ("prefix_tokens", "streams", "prompt_tokens", "shared_tokens"),
    [
        (8000, 128, 0, 7936),
        (512, 128, 0, 512),
        (256, 128, 0, 0),
        (128, 512, 0, 0),
        (65_536, 5, 0, 65_536),
        (65_536, 4, 0, 0),
        (4096, 8, 0, 0),
        (4096, 0, 200, 4224),
        (1024, 0, 200, 0),
        (4096, 0, 500, 0),
    ],
)
def test_a_prefix_is_shared_only_when_that_pays(
    prefix_tokens, streams, prompt_tokens, shared_tokens
):
    prefix = blocks_for(prefix_tokens)
    readers = readers_after(prefix, streams) + readers_after(prefix, not streams, prompt_tokens)
    expected = [(0, shared_tokens, list(range(len(readers))))] if shared_tokens else []
    assert SHARING.groups(readers) == expected


def test_groups_lie_side_by_side_and_inside_each_other():
    system, other = blocks_for(1024), blocks_for(2048)
    readers = [
        *readers_after(system + blocks_for(8192), 10),
        *readers_after([], 1),
        *readers_after(other, 6),
        *readers_after(system + blocks_for(8192), 3),
    ]
    assert SHARING.groups(readers) == [
        (0, 1024, [*range(10), 17, 18, 19]),
        (0, 2048, [*range(11, 17)]),
        (1024, 9216, [*range(10)]),
    ]


def test_a_member_that_leaves_early_shortens_nothing_for_the_others():
    prefix = blocks_for(8192)
    # The last has all of the blocks, but is still computing them.
    readers = [
        *readers_after(prefix, 20),
        *readers_after(prefix[:32], 1),
        Reader(prefix, 600, 9, True),
    ]
    assert SHARING.groups(readers) == [
        (0, 512, [*range(22)]),
        (512, 1024, [*range(21)]),
        (1024, 8192, [*range(20)]),
    ]


@pytest.mark.parametrize(("streams", "readings"), [(4, 4), (16, 2), (33, 4), (128, 8)])
def test_a_steps_work_counts_a_prefix_twice_for_each_32_streams(streams, readings):
    readers = readers_after(blocks_for(8192), streams)
    chunks = [Chunk([0], each.start, each.blocks, None) for each in readers]
    work = StepWork.of(chunks, SHARING)
    assert work.context_tokens == readings * 8192 + streams * 201
    assert work.context_tokens + work.unread_tokens == StepWork.of(chunks).context_tokens
