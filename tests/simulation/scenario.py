"""One seeded run of real routers and workers under faults, checked against the invariants.

python -m tests.simulation.scenario SEEDS [FIRST]
"""

import asyncio
import logging
import multiprocessing
import sys
import traceback
from collections import Counter

from cluster.tools.simulation.virtual_time import simulate
from protocol.logs import log, silenced
from protocol.worker_pb2 import Retention
from tests.support.simulated import POISON, Cluster, now_s
from tests.support.workers import random_prompt

_TRAFFIC_S = 3
# Above every deadline that a request can meet, one after another.
_LONGEST_REQUEST_S = 600
_RETENTION_SHARE = 0.4


class Scenario:
    fault_kinds = ("kill", "freeze", "hang", "drain", "fail", "link", "cut", "break", "router")

    def __init__(self, seed):
        self.seed = seed
        self.calls = []
        self.seen = Counter()
        self.make_cluster = Cluster

    async def run(self):
        await self._build()
        cluster, rng = self.cluster, self.cluster.rng
        faults = [cluster.spawn(self._fault()) for _ in range(rng.choice([0, 1, 1, 2, 3, 6]))]
        watch = cluster.spawn(self._watch())
        role_changes = cluster.spawn(self._change_roles())
        await self._traffic()
        async with asyncio.timeout(_LONGEST_REQUEST_S):
            for call in self.calls:
                await call.done()
            await asyncio.gather(*faults, role_changes)
        # A lease whose reader or router could not say so ends by its timer.
        await cluster.settle(within_s=self.lease_s + 10)
        assert not watch.done(), watch.exception()
        for call in self.calls:
            await call.done()
            # With no more than two faults, a client may be refused but must not lose its stream.
            if call.error and POISON not in call.prompt and len(faults) <= 2 and not self.may_fail:
                assert call.error.code in ("overloaded", "not_ready"), call.error
                assert not call.times_s
            self.seen["errors" if call.error else "replies"] += 1
            self.seen["migrations"] += call.trace.migrations
            self.seen["transfers"] += call.trace.transferred_tokens > 0

    async def _build(self):
        rng = Cluster(seed=self.seed).rng
        self.lease_s = rng.choice([0.02, 0.1, 1, 5])
        self.may_fail = self.poisoned = rng.random() < 0.05
        self.cluster = cluster = self.make_cluster(
            seed=rng.getrandbits(32),
            link_gb_per_s=rng.choice([50, 1e-5, 1e-6]),
            transfer={"lease_s": self.lease_s, "timeout_s": rng.choice([0.05, 2, 30])},
            slo=rng.choice([None, {"ttft_ms": 200, "tpot_ms": 50}]),
            split=rng.choice(["always", "always", "auto", "never"]),
            policy=rng.choice(["kv", "kv", "kv", "round_robin", "least_loaded"]),
        )
        cluster.overlaps = self.seed % 2 == 1
        roles = ["prefill"] * rng.randint(1, 2) + ["decode"] * rng.randint(1, 3)
        # All the workers, or only some, are in a pool with `role: auto`.
        auto_share = rng.choice([0, 0, 0.5, 1])
        for role in roles:
            await cluster.add_worker(
                "auto" if rng.random() < auto_share else role,
                kv_cache_tokens=rng.choice([640, 1024, 4096]),
                step_tokens=rng.choice([64, 256]),
                max_sequences=rng.choice([2, 8, 64]),
                step_ms=rng.choice([10, 30]),
                host_tokens=rng.choice([0, 0, 256, 4096]),
                host_gb_per_s=rng.choice([0.2, 25]),
            )
        await cluster.start(routers=rng.randint(1, 2))
        self.specs = [member.spec for member in cluster.workers.values()]
        cluster.network.jitter_s = rng.choice([0, 0.02, 0.5])
        cluster.network.loss = rng.choice([0, 0, 0.02])

    async def _traffic(self):
        cluster, rng = self.cluster, self.cluster.rng
        stems = [random_prompt(400, stem) for stem in range(3)]
        for number in range(count := rng.randint(8, 24)):
            prompt = rng.choice(stems)[: rng.choice([0, 15, 16, 17, 200, 400])]
            prompt += random_prompt(rng.choice([0, 1, 16, 150] if prompt else [1, 32]), number)
            if self.poisoned and number == count // 2:
                prompt.append(POISON)
            sampling = {"temperature": rng.choice([0, 1]), "seed": number}
            sampling["stop_token_ids"] = rng.sample(range(100, 400), rng.choice([0, 10]))
            order = {"tenant": rng.choice("ab"), "priority": rng.choice([0, 0, 0, 1])}
            if number % 3 == 0:
                terms = {"tokens": number % 2 * 100, "duration_s": 1 + number % 4}
                order["retentions"] = [Retention(share=_RETENTION_SHARE, **terms)]
            router = rng.choice(cluster.routers)
            max_tokens = rng.choice([1, 2, 10, 40])
            call = cluster.call(prompt, max_tokens, router=router, order=order, **sampling)
            self.calls.append(call)
            if rng.random() < 0.2:
                asyncio.get_running_loop().call_later(rng.expovariate(8), call.leave)
            await asyncio.sleep(rng.choice([0, rng.expovariate(count / _TRAFFIC_S / 2)]))

    async def _change_roles(self):
        """Far more often than the policy would. It is no fault, so it may cost no stream."""
        cluster, rng = self.cluster, self.cluster.rng
        for _ in range(rng.choice([1, 4, 16])):
            await asyncio.sleep(rng.expovariate(4 / _TRAFFIC_S))
            if able := [each for each in cluster.workers if each.startswith("auto")]:
                worker_id = rng.choice(able)
                self.seen["role changes under load"] += cluster.load(worker_id).active_requests > 0
                cluster.change_role(worker_id)

    async def _fault(self):
        cluster, rng = self.cluster, self.cluster.rng
        await asyncio.sleep(rng.uniform(0, _TRAFFIC_S))
        if not cluster.workers:
            return
        kind = rng.choice(self.fault_kinds)
        self.seen[kind] += 1
        busy = [call.state.assignment.worker.id for call in self.calls if call.state.assignment]
        victim = rng.choice(
            [each for each in busy if each in cluster.workers] or [*cluster.workers]
        )
        router = rng.choice(cluster.routers)
        undo = None
        match kind:
            case "kill":
                cluster.kill(victim)
            case "drain":
                await self._drain(victim)
            case "fail":
                cluster.workers[victim].runner.fails = True
                undo = lambda: cluster.kill(victim)  # noqa: E731 (as its health check would)
            case "freeze" | "hang":
                undo = getattr(cluster, kind)(victim)
            case "link":
                others = [each for each in cluster.workers if each != victim]
                undo = cluster.cut(victim, rng.choice(others or [router.id]))
            case "cut":
                undo = cluster.cut(victim, router.id)
            case "break":
                cluster.break_streams(victim)
            case "router":
                cluster.add_router()
                cluster.kill_router(router)
                for call in self.calls:
                    if call.router is router:
                        call.leave()
        if undo:
            await asyncio.sleep(rng.choice([0.1, 1, 4, 4, 6, 25]))
            undo()

    async def _drain(self, victim):
        """Earlier prompts come again while it hands over its cache, and once it has gone."""
        cluster, rng = self.cluster, self.cluster.rng
        engine = cluster.workers[victim].engine
        hand_over = engine.hand_over
        repeats = []

        def repeat():
            earlier = [call.prompt for call in self.calls if POISON not in call.prompt]
            for prompt in rng.sample(earlier, min(len(earlier), 3)):
                repeats.append(cluster.call(prompt, 2, router=rng.choice(cluster.routers)))
                self.calls.append(repeats[-1])

        async def hand_over_under_load(addresses):
            repeat()
            if rng.random() < 0.3:
                asyncio.get_running_loop().call_later(rng.expovariate(20), cluster.kill, victim)
            blocks = await hand_over(addresses)
            self.seen["handovers"] += blocks > 0
            return blocks

        engine.hand_over = hand_over_under_load
        await cluster.drain(victim)
        repeat()
        for call in repeats:
            await call.done()

    async def _watch(self):
        """Checks each worker's blocks and bounds, and replaces the dead as Serve would."""
        cluster = self.cluster
        short_since_s = None
        while True:
            await asyncio.sleep(0.1 if now_s() < 2 * _TRAFFIC_S else 1)
            for member in cluster.workers.values():
                _audit(member)
            present = [member.spec for member in cluster.workers.values()]
            missing = [spec for spec in self.specs if not any(spec is each for each in present)]
            short_since_s = (short_since_s or now_s()) if missing else None
            if missing and now_s() > short_since_s + 1:
                await cluster.restart(missing[0])


def _audit(member):
    """No block that a sequence or a lease has may be free, and no two may write to one."""
    scheduler = member.engine._scheduler
    references = scheduler.pool._references
    holders, writers = Counter(), Counter()
    for sequence in scheduler._sequences.values():
        holders.update(sequence.blocks)
        writers.update(sequence.blocks[sequence.committed_blocks :])
    for lease in member.exchange.leases._leases.values():
        holders.update(lease.blocks)
    assert all(references[block] >= count for block, count in holders.items()), "a block is free"
    assert all(holders[block] == 1 for block in writers), "a block has two writers"
    pool = scheduler.pool
    unused_keys = [key for key, block in pool._block_of.items() if not references[block]]
    assert sorted(pool.evictable) == sorted(unused_keys), "the eviction queue is wrong"
    for account in pool.retained._accounts.values():
        assert len(account.keys) <= _RETENTION_SHARE * pool.total_blocks, "a quota is exceeded"
    admitted = len(scheduler._running) + len(scheduler.inbound)
    assert admitted <= member.spec.engine.batching.max_sequences


class _Errors(logging.Handler):
    """Routers and workers survive their own bugs, and only log them."""

    def __init__(self):
        super().__init__(logging.ERROR)
        self.found = []

    def emit(self, record):
        if not (record.exc_info and record.exc_info[0] is MemoryError):
            self.found.append(self.format(record))


def run_seed(seed, kind=Scenario):
    """What happened in it, counted. Raises AssertionError, naming the seed, if it went wrong."""
    scenario, errors = kind(seed), _Errors()
    loggers = (log, logging.getLogger("asyncio"))
    for logger in loggers:
        logger.addHandler(errors)
    try:
        with silenced():
            simulate(scenario.run())
        assert not errors.found
    except Exception as error:
        raise AssertionError(
            f"seed {seed} failed: {error!r}\n" + "\n".join(errors.found)
        ) from error
    finally:
        for logger in loggers:
            logger.removeHandler(errors)
    return scenario.seen


def _try_seed(seed):
    # That module builds on this one.
    from tests.simulation.two_models import TwoModels

    try:
        return run_seed(seed) + (run_seed(seed, TwoModels) if seed % 4 == 0 else Counter())
    except AssertionError:
        traceback.print_exc(limit=-2)
        return Counter(failed_seeds=1)


def main(seeds, first=0):
    with multiprocessing.Pool() as pool:
        seen = sum(pool.imap_unordered(_try_seed, range(first, first + seeds), 10), Counter())
    print(f"{seeds} seeds:", ", ".join(f"{count} {name}" for name, count in sorted(seen.items())))
    return bool(seen["failed_seeds"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
