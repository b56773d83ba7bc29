"""The token counts that penalties are computed from.

The repetition penalty is transformers': it scales the logit of any token in the prompt or the
reply. Presence and frequency penalties are OpenAI's: they subtract, and count the reply alone.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import ref

import numpy as np
import torch
from numpy.typing import NDArray

from worker.engines.builtin.options.rows import Row, RowOptions
from worker.engines.builtin.options.shaping import NO_TOKEN
from worker.engines.builtin.upload import upload


@dataclass(slots=True)
class _Seat:
    """An order's row of the table, and how many of its tokens that row has counted."""

    number: int
    counted: int = 0


class TokenCounts:
    """The counts stay on the device, which adds each step's token before the host has seen it.

    The table is only a cache: an order that is new, or has lost its seat, is counted afresh.
    """

    def __init__(self, max_sequences: int, vocab_size: int, device: torch.device) -> None:
        # In the format of `Shaping.counts`.
        self.table = torch.empty(max_sequences, vocab_size, dtype=torch.int32, device=device)
        # Least recently used first. Weak, as nothing says when an order has ended.
        self._seats: OrderedDict[ref[RowOptions], _Seat] = OrderedDict()

    def describe(self, rows: Sequence[Row], shapes: NDArray[np.void]) -> None:
        """Fill in these rows' penalties. The shapes must then be applied, once."""
        # Otherwise a new order could take the seat of one that comes later in the same step.
        for row in rows:
            if (key := ref(row.options)) in self._seats:
                self._seats.move_to_end(key)
        described = []
        for row in rows:
            seat = self._seat(row.options)
            token = self._catch_up(seat, row)
            described.append((seat.number, token, -1, *row.options.penalty))
        shapes[[row.number for row in rows]] = np.array(described, shapes.dtype)

    def _catch_up(self, seat: _Seat, row: Row) -> int:
        """Count all that the row lacks but its last token, which is returned."""
        tokens, last = row.history.tokens, row.position - 1
        if not seat.counted:
            seat.counted = row.history.order.prompt_tokens
            self.table[seat.number].zero_().index_fill_(0, self._upload(tokens[: seat.counted]), 1)
        if seat.counted < last:
            reply = self._upload(tokens[seat.counted : last])
            self.table[seat.number].index_add_(0, reply, self.table.new_full([len(reply)], 2))
        token = row.last_token if seat.counted <= last else NO_TOKEN
        seat.counted = row.position
        return token

    def _upload(self, tokens: Sequence[int]) -> torch.Tensor:
        return upload(torch.from_numpy(np.array(tokens, np.int64)), self.table.device)

    def _seat(self, options: RowOptions) -> _Seat:
        seats, key = self._seats, ref(options)
        if key not in seats:
            is_full = len(seats) == len(self.table)
            seats[key] = _Seat(seats.popitem(last=False)[1].number if is_full else len(seats))
        return seats[key]
