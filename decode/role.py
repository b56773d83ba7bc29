"""How a decode worker batches and admits."""

from protocol.worker_pb2 import Load
from worker.engines.interface import EngineInfo
from worker.settings import Batching, RoleName

# An order behind this many poolfuls waits for as many whole generations of replies.
MAX_QUEUED_POOLFULS = 8


class DecodeRole:
    name: RoleName = "decode"
    # Every stream waits out a step, so a local prefill gets only a small part of each.
    batching = Batching(step_tokens=2048, max_sequences=512)

    def has_room(self, load: Load, info: EngineInfo) -> bool:
        """Decode is bound by memory, so its queue is bounded in blocks."""
        return load.wanted_blocks < MAX_QUEUED_POOLFULS * info.total_blocks
