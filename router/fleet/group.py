"""Workers that are alike: those of one pool and role, unless the pool is being upgraded."""

import random
from collections.abc import Sequence
from itertools import chain
from statistics import fmean

from protocol import worker_pb2 as pb
from protocol.step_costs import assumed_step_costs
from router.fleet.sparse_index import SparseIndex
from router.fleet.worker_view import WorkerView

_VAST_WORKERS = 128
# In a vast group, at most this many workers' indexes are searched for one prompt.
_ASKED_WORKERS = 16


def group_key(hello: pb.Hello) -> bytes:
    return _shared_part(hello).SerializeToString(deterministic=True)


def _shared_part(hello: pb.Hello) -> pb.Hello:
    """Not `total_blocks`, which differs a little between equal GPUs."""
    return pb.Hello(
        pool=hello.pool,
        role=hello.role,
        layout=hello.layout,
        max_context_tokens=hello.max_context_tokens,
        features=hello.features,
        adapters=hello.adapters,
        adapter_ids=hello.adapter_ids,
        step_tokens=hello.step_tokens,
        max_sequences=hello.max_sequences,
    )


class Group:
    def __init__(self, hello: pb.Hello) -> None:
        # Only the fields that all its members have in common.
        self.hello = _shared_part(hello)
        self.features = frozenset(hello.features)
        # What an order may call an adapter.
        self.adapters = frozenset((*hello.adapters, *hello.adapter_ids))
        self.current_adapter_ids = dict(
            zip(hello.adapters, hello.adapter_ids or hello.adapters, strict=False)
        )
        self.step_costs = assumed_step_costs()
        self.members: list[WorkerView] = []
        self.ready: list[WorkerView] = []
        # The KV capacity of the ready members together.
        self.ready_blocks = 0
        self._responsive: list[WorkerView] = []
        self._sparse_index = SparseIndex()

    @property
    def is_vast(self) -> bool:
        """So large that placement trades a little of its quality for the router's time."""
        return len(self._responsive) > _VAST_WORKERS

    def add(self, worker: WorkerView) -> None:
        self.members.append(worker)
        self._sparse_index.add(worker)
        self.review()

    def remove(self, worker: WorkerView) -> None:
        self.members.remove(worker)
        self._sparse_index.remove(worker)
        self.review()

    def review(self) -> None:
        """Call it when a member changes its state."""
        self.ready = [each for each in self.members if each.state == "ready"]
        self.ready_blocks = sum(each.hello.total_blocks for each in self.ready)
        self._responsive = [each for each in self.members if not each.is_unresponsive]

    def update_step_costs(self) -> None:
        """All get the same costs: noise between equal workers would outweigh a cached prefix."""
        all_costs = [
            each.report.step_costs for each in self.members if each.report.HasField("step_costs")
        ]
        if all_costs:
            for field in self.step_costs.DESCRIPTOR.fields:
                mean = fmean([getattr(costs, field.name) for costs in all_costs])
                setattr(self.step_costs, field.name, mean)

    def deepest_holders(
        self, keys: Sequence[int], rng: random.Random
    ) -> tuple[int, list[WorkerView]]:
        """The longest prefix that any member has in either tier, in blocks, and who has it.

        Most workers take one look-up a tier, for the last block of the best so far.
        """
        blocks = 0
        holders: list[WorkerView] = []
        if not keys:
            return blocks, holders
        last_key = keys[0]
        for worker in self._worth_asking(keys, rng):
            index = worker.index
            if last_key in index.keys or last_key in index.host_keys:
                next_key = keys[blocks] if blocks < len(keys) else None
                if next_key in index.keys or next_key in index.host_keys:
                    held_blocks = index.held_blocks(keys, index.cached_blocks(keys))
                    blocks, holders = max(blocks + 1, held_blocks), []
                    last_key = keys[blocks - 1]
                holders.append(worker)
        return blocks, holders

    def _worth_asking(self, keys: Sequence[int], rng: random.Random) -> list[WorkerView]:
        if not self.is_vast:
            return self._responsive
        for workers in chain(self._sparse_index.holders_by_depth(keys), [self._responsive]):
            if len(workers) > _ASKED_WORKERS:
                workers = rng.sample(workers, _ASKED_WORKERS)
            # A host tier may hold only the end of a prefix, so check the first block too.
            usable = [
                each
                for each in workers
                if not each.is_unresponsive
                and (keys[0] in each.index.keys or keys[0] in each.index.host_keys)
            ]
            if usable:
                return usable
        return []
