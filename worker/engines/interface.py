"""The one interface between a worker and its engine.

It speaks of orders and tokens, not of steps to run or blocks to fill, because TensorRT-LLM keeps
its scheduler and its memory to itself.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from protocol.worker_pb2 import (
    Ending,
    Feature,
    KvLayout,
    Load,
    OrderStart,
    TokenLogprobs,
    WorkOrder,
)
from worker.engines.adapter_files import AdapterFiles
from worker.settings import Batching


@dataclass(frozen=True)
class EngineInfo:
    layout: KvLayout
    max_context_tokens: int
    total_blocks: int
    vocab_size: int
    features: frozenset[Feature] = frozenset()
    # The ids of its LoRA adapters, which is what orders call them.
    adapters: tuple[str, ...] = ()
    # Whether a step reads a prefix once for the streams that share it, as `PrefixSharing` says.
    shares_prefixes: bool = False


@dataclass(slots=True)
class Report:
    """What happened since the last report: usually one step. It may be empty but for the load."""

    starts: list[OrderStart] = field(default_factory=list)
    # (order id, token id, log probabilities if the order asked for them)
    tokens: list[tuple[int, int, TokenLogprobs | None]] = field(default_factory=list)
    endings: list[Ending] = field(default_factory=list)
    # Keys from `protocol.block_keys`: True if now cached, False if no longer.
    block_changes: dict[int, bool] = field(default_factory=dict)
    # The same for the host tier, if the engine tells its tiers apart.
    host_changes: dict[int, bool] = field(default_factory=dict)
    # An order's id, once for each of its `tokens` that was an accepted draft token.
    accepted_drafts: list[int] = field(default_factory=list)


class Engine(Protocol):
    """Every method is called on the worker's event loop, and none may block it.

    An engine is built from an `EngineSpec` and the worker's `kvtransfer.exchange.Exchange`.
    """

    async def start(self, report: Callable[[Report], None]) -> EngineInfo:
        """Load, warm up and open the exchange. Raises SetupError if the operator can fix the cause.

        From then on, call `report` on the event loop whenever there is output or `load` changes.
        """

    def submit(self, order: WorkOrder) -> None:
        """Take an order that the worker has checked against `EngineInfo`. Never raises.

        Unless cancelled, the order gets one `OrderStart` with its first token, then exactly one
        `Ending` with or after its last. An order that fails may get the `Ending` alone.
        With `prefill_only`, it ends as HANDED_OFF after one token, unless that token finishes it.
        A ticket that cannot be used is a cache miss: the engine computes what it lacks.

        Only an engine with FEATURE_FETCH gets an order with a `kv_source`, or one with `awaits_kv`.
        The latter is submitted again, with one more token and a ticket, when its `KvReady` comes.
        """

    def cancel(self, order_id: int) -> None:
        """Stop an order and report nothing more of it. Unknown and ended orders are ignored."""

    def load(self) -> Load:
        """The load right now, every submitted order included. Cheap: it is read for each frame."""

    def check_health(self) -> None:
        """Raise if the engine cannot go on."""

    async def close(self) -> None:
        """Stop, and free the device. Repeatable, and bounded in time."""


@runtime_checkable
class RoleChangingEngine(Engine, Protocol):
    """An engine whose definition lists the option `role: auto`."""

    def set_batching(self, batching: Batching) -> None:
        """Plan later steps within these limits, which do not exceed the spec's `batching`.

        Running orders go on, even if there are more of them than `max_sequences`.
        """


@runtime_checkable
class HandoverEngine(Engine, Protocol):
    """An engine that can take over the cached prefixes of a worker that stops."""

    def stop_adopting(self) -> None:
        """Take none from now on."""

    async def hand_over(self, addresses: Sequence[str]) -> int:
        """Offer this engine's to those workers, for a bounded time. Returns the blocks copied."""


@runtime_checkable
class AdapterChangingEngine(Engine, Protocol):
    """An engine whose definition lists the option `enable_lora`."""

    async def add_adapter(self, files: AdapterFiles) -> None:
        """Take orders for `files.id` from now on, without disturbing those that are running.

        Raises SetupError, naming the adapter, if it is broken or there is no room for it.
        """
