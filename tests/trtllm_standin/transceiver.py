"""Moves KV between processes as files. Nothing frees unread KV but the timeout."""

import math
import os
import shutil
import tempfile
import time
from pathlib import Path

# Opaque state is bytes, and no text encoding would carry it.
_MARK = b"\xff\x00"


class Transceiver:
    def __init__(self, timeout_ms: int | None) -> None:
        self.timeout_s = math.inf if timeout_ms is None else timeout_ms / 1000
        self._folder = Path(tempfile.mkdtemp(prefix="trtllm-standin-"))
        self._pins: dict[Path, tuple[int, float, int]] = {}

    def offer(self, request_id: int, state: int, blocks: int, rank: int) -> bytes:
        path = self._folder / str(request_id)
        assert path not in self._pins, "two transfers have one id"
        path.write_text(str(state))
        self._pins[path] = blocks, time.monotonic() + self.timeout_s, rank
        return _MARK + os.fsencode(self._folder)

    def pinned_blocks(self, rank: int) -> int:
        for path, (_, deadline_s, _) in list(self._pins.items()):
            if time.monotonic() > deadline_s or not path.exists():
                path.unlink(missing_ok=True)
                del self._pins[path]
        return sum(blocks for blocks, _, holder in self._pins.values() if holder == rank)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def fetch(opaque_state: bytes, request_id: int) -> int | None:
    """The KV, once. None if it is not there, which the library cannot tell from being late."""
    path = Path(os.fsdecode(opaque_state.removeprefix(_MARK))) / str(request_id)
    try:
        state = int(path.read_text())
        path.unlink()
    except FileNotFoundError:
        return None
    return state
