"""An engine made of the scheduler, a runner and the worker's exchange."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any

from kvtransfer.errors import TransferError
from kvtransfer.exchange import Exchange, parse_ticket
from protocol.adapter_ids import name_in
from protocol.logs import log
from protocol.tokens import order_length
from protocol.transfer_pb2 import Ticket
from protocol.worker_pb2 import (
    FEATURE_FETCH,
    FEATURE_RETENTION,
    FEATURE_SEED,
    Ending,
    KvLayout,
    Load,
    WorkOrder,
)
from worker.engines.adapter_files import AdapterFiles
from worker.engines.interface import EngineInfo, Report
from worker.engines.paged.adapter_slots import AdapterRunner, AdapterSlots
from worker.engines.paged.handover import Handover
from worker.engines.paged.host_tier import Save
from worker.engines.paged.inbound import Borrow, Fetch, Restore
from worker.engines.paged.lending import Lending
from worker.engines.paged.runner import GrammarError, HostMemory, Runner
from worker.engines.paged.scheduler import Scheduler, StepPlan
from worker.engines.paged.sequence import TokenSequence
from worker.engines.paged.step_timer import StepTimer
from worker.engines.paged.stepper import Stepper
from worker.settings import Batching, EngineSpec

# Routers leave a stuck worker at once. Replacing it can take minutes, so that waits to be sure.
_REPLACE_AFTER_STALL_S = 30


class PagedEngine:
    """Everything here lives on the event loop, and so needs no lock."""

    scheduler_type = Scheduler
    _scheduler: Scheduler
    _stepper: Stepper
    _adapters: AdapterSlots
    _host_memory: HostMemory | None
    _lending: Lending
    _handover: Handover
    _report: Callable[[Report], None]

    def __init__(self, spec: EngineSpec, exchange: Exchange, runner: Runner) -> None:
        self._spec = spec
        self._exchange = exchange
        self._runner = runner
        self._clock = asyncio.get_running_loop().time
        self._timer = StepTimer(self._clock)
        self._has_work = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._preparing: dict[int, asyncio.Task[None]] = {}
        # By order id, until its first token.
        self._transfer_faults: dict[int, str] = {}
        self._restored_tokens = 0
        self._failure: Exception | None = None

    async def start(self, report: Callable[[Report], None]) -> EngineInfo:
        spec = self._spec
        self._report = report
        model = await self._runner.open()
        memory = model.memory
        context_tokens = min(spec.max_context_tokens, memory.total_blocks * spec.block_tokens)
        step_tokens = min(spec.batching.step_tokens, context_tokens)
        await self._timer.calibrate(
            self._runner, model, spec.block_tokens, step_tokens, spec.batching.max_sequences
        )
        self._scheduler = self.scheduler_type(
            memory.total_blocks,
            spec.block_tokens,
            spec.batching,
            self._clock,
            self._offer,
            model.host.total_blocks if model.host else 0,
        )
        self._stepper = Stepper(spec, self._scheduler, self._runner, model, self._timer)
        self._adapters = AdapterSlots(model.adapters)
        self._host_memory = model.host
        self._lending = Lending(self._scheduler.pool, spec.block_tokens, self._offer, self._changed)
        layout = KvLayout(
            engine=spec.name,
            model=spec.model.name,
            revision=spec.model.revision,
            kv_dtype=model.kv_dtype,
            block_tokens=spec.block_tokens,
            block_bytes=memory.block_bytes,
            details={"weights": spec.weights, **model.details},
        )
        await self._exchange.open(layout, memory, self._lending.lend)
        self._handover = Handover(self._scheduler.pool, self._exchange, self._changed)
        self._exchange.service.adopt = self._handover.adopt
        self._spawn(self._run_steps())
        return EngineInfo(
            layout=layout,
            max_context_tokens=context_tokens,
            total_blocks=memory.total_blocks,
            vocab_size=model.vocab_size,
            features=model.features | {FEATURE_SEED, FEATURE_FETCH, FEATURE_RETENTION},
            adapters=model.adapters.ids if model.adapters else (),
            shares_prefixes=model.prefix_sharing is not None,
        )

    def submit(self, order: WorkOrder) -> None:
        if self._failure is not None:
            self._report(Report(endings=[_failed(order.order_id)]))
            return
        sequence = self._scheduler.add(order, _usable_ticket(order))
        if not sequence.is_prepared and order.order_id not in self._preparing:
            self._preparing[order.order_id] = self._spawn(self._prepare(sequence, order))
        self._changed()

    def cancel(self, order_id: int) -> None:
        if (preparing := self._preparing.pop(order_id, None)) is not None:
            preparing.cancel()
        self._scheduler.cancel(order_id)
        self._adapters.release(order_id)
        self._transfer_faults.pop(order_id, None)
        self._changed()

    def set_batching(self, batching: Batching) -> None:
        self._scheduler.batching = batching
        self._has_work.set()

    def stop_adopting(self) -> None:
        self._exchange.service.adopt = None

    async def hand_over(self, addresses: Sequence[str]) -> int:
        self._scheduler.pool.expire_retentions(self._clock())
        return await self._handover.give(addresses)

    async def add_adapter(self, files: AdapterFiles) -> None:
        assert isinstance(self._runner, AdapterRunner)
        self._adapters.memory = await self._runner.add_adapter(files)

    def load(self) -> Load:
        load = self._scheduler.load()
        load.leases = len(self._exchange.leases)
        self._exchange.meter.add_to(load)
        self._stepper.add_to(load)
        load.loaded_adapters.extend(dict.fromkeys(map(name_in, self._adapters.loaded)))
        load.restored_tokens = self._restored_tokens
        load.step_costs.CopyFrom(self._timer.meter.step_costs)
        # Streams may have ended since the step began.
        load.unread_tokens = min(self._timer.unread_tokens, load.context_tokens)
        load.token_gap_s = self._timer.meter.token_gap_s(load.context_tokens - load.unread_tokens)
        if self._failure is not None or self._timer.stalled_s:
            load.state = Load.STUCK
        return load

    def check_health(self) -> None:
        if self._failure is not None:
            raise RuntimeError("an engine step failed") from self._failure
        if self._timer.stalled_s > _REPLACE_AFTER_STALL_S:
            raise RuntimeError("an engine step does not end, so the engine is taken to be hung")

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._runner.close()

    async def _run_steps(self) -> None:
        try:
            while True:
                self._has_work.clear()
                plan = self._plan()
                self._start_kv_loads()
                if plan is None:
                    self._timer.note_idle()
                    await self._has_work.wait()
                else:
                    self._publish(await self._step(plan))
        except Exception as error:
            self._fail(error)

    def _plan(self) -> StepPlan | None:
        return self._stepper.plan()

    async def _step(self, plan: StepPlan) -> Report:
        return await self._stepper.step(plan)

    def _fail(self, error: Exception) -> None:
        """A device that failed once cannot be trusted: the health check gets us replaced."""
        log.error("an engine step failed", exc_info=error)
        self._failure = error
        self.stop_adopting()
        order_ids = self._scheduler.order_ids()
        for order_id in order_ids:
            self._scheduler.cancel(order_id)
        self._publish(Report(endings=[_failed(each) for each in order_ids]))

    def _publish(self, report: Report) -> None:
        for start in report.starts:
            if fault := self._transfer_faults.pop(start.order_id, None):
                log.warning("KV transfer failed, so the prompt was computed again: %s", fault)
        for ending in report.endings:
            self._adapters.release(ending.order_id)
            self._transfer_faults.pop(ending.order_id, None)
        report.host_changes = self._scheduler.host.pool.take_changes()
        self._lending.note(report.block_changes)
        self._report(report)

    def _changed(self) -> None:
        self._start_kv_loads()
        self._has_work.set()
        self._publish(Report(block_changes=self._scheduler.pool.take_changes()))

    async def _prepare(self, sequence: TokenSequence, order: WorkOrder) -> None:
        try:
            if order.HasField("grammar"):
                assert sequence.history is not None
                await self._runner.prepare(sequence.history)
            if order.adapter:
                sequence.adapter_slot = await self._adapters.hold(order.order_id, order.adapter)
            sequence.is_prepared = True
        except Exception as error:
            ending = _failed(sequence.order_id)
            if isinstance(error, GrammarError):
                ending.reason, ending.detail = error.reason, str(error)
            else:
                log.exception("an order's grammar or adapter could not be prepared")
                if order.adapter:
                    ending.detail = f"the adapter {name_in(order.adapter)} could not be loaded"
            if not sequence.ended:
                self._scheduler.cancel(sequence.order_id)
                self._publish(Report(endings=[ending]))
        del self._preparing[sequence.order_id]
        self._changed()

    # ---- KV on its way ----

    def _start_kv_loads(self) -> None:
        for kv_load in self._scheduler.take_kv_loads():
            match kv_load:
                case Borrow():
                    self._spawn(self._borrow(kv_load))
                case Fetch():
                    self._spawn(self._fetch(kv_load))
                case Restore():
                    self._spawn(self._restore(kv_load))
        if (save := self._scheduler.host.take_save()) is not None:
            self._spawn(self._save(save))

    async def _save(self, save: Save) -> None:
        assert self._host_memory is not None
        try:
            await self._host_memory.save(save.blocks, save.host_blocks)
        except Exception as error:
            self._fail(error)
            return
        self._scheduler.host.saved(save)
        self._changed()

    async def _restore(self, restore: Restore) -> None:
        assert self._host_memory is not None
        began_s, tokens = self._clock(), len(restore.into) * self._spec.block_tokens
        try:
            await self._host_memory.restore(restore.into, restore.host_blocks)
        except Exception as error:
            self._fail(error)
            return
        self._timer.meter.record_restore(tokens, self._clock() - began_s)
        self._restored_tokens += tokens
        self._scheduler.inbound.restored(restore)
        self._changed()

    async def _borrow(self, borrow: Borrow) -> None:
        ticket = None
        try:
            ticket = await self._exchange.borrow(borrow.kv_source, borrow.keys, borrow.skip_blocks)
        except Exception as error:  # whatever went wrong, the order can still be computed here
            self._note_fault(
                borrow,
                f"worker {borrow.kv_source.worker_id} did not supply its cached prefix: {error}",
            )
        used = self._scheduler.inbound.lent(borrow, ticket)
        self._changed()
        if ticket is not None and ticket.blocks and not used:
            await self._exchange.give_back(ticket)

    async def _fetch(self, fetch: Fetch) -> None:
        on_settled = partial(self._release_blocks, fetch.into)
        try:
            pulled = await self._exchange.pull(
                fetch.ticket, fetch.skip_blocks, fetch.into, on_settled
            )
        except Exception as error:  # whatever went wrong, the order can still be computed here
            self._note_fault(fetch, str(error) or repr(error))
            self._scheduler.fetch_failed(fetch)
        else:
            self._scheduler.inbound.fetched(fetch, pulled.transport, pulled.copy_s, self._clock())
        self._changed()

    def _note_fault(self, kv_load: Borrow | Fetch, fault: str) -> None:
        """It is logged only if the order goes on to give a token. When a client leaves, the router
        ends the lease too, and a transfer can fail for that before the order is cancelled here."""
        if self._scheduler.inbound.is_awaited(kv_load):
            self._transfer_faults[kv_load.sequence.order_id] = fault

    def _offer(self, lease_id: int, tokens: int, blocks: list[int]) -> bytes:
        on_end = partial(self._release_blocks, blocks)
        return self._exchange.offer(lease_id, tokens, on_end, blocks=blocks)

    def _release_blocks(self, blocks: list[int]) -> None:
        self._scheduler.pool.release(blocks)
        self._changed()

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _usable_ticket(order: WorkOrder) -> Ticket | None:
    try:
        ticket = parse_ticket(order.ticket)
    except TransferError:
        return None
    return ticket if 0 < ticket.tokens < order_length(order) else None


def _failed(order_id: int) -> Ending:
    return Ending(order_id=order_id, reason=Ending.FAILED, detail="the engine failed")
