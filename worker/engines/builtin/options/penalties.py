"""Penalties on tokens that have appeared.

The repetition penalty is transformers': it scales the logit of any token in the prompt or the
reply. Presence and frequency penalties are OpenAI's: they subtract, and count the reply alone.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import ref

import numpy as np
import torch
from torch import Tensor

from worker.engines.builtin.options.rows import Penalty, Row, RowOptions
from worker.engines.builtin.sampling import LIMIT
from worker.engines.builtin.upload import upload, upload_indices


@dataclass(slots=True)
class _Seat:
    """An order's row of the table, and how many of its tokens that row has counted."""

    number: int
    counted: int = 0


class Penalties:
    """Keeps counts on the device, so that a step uploads one token for each order.

    The table is only a cache: an order that is new, or has lost its seat, is counted afresh.
    """

    def __init__(self, max_sequences: int, vocab_size: int, device: torch.device) -> None:
        # Twice a token's count in the reply, plus one if it is in the prompt.
        self._table = torch.empty(max_sequences, vocab_size, dtype=torch.int32, device=device)
        # Least recently used first. Weak, as nothing says when an order has ended.
        self._seats: OrderedDict[ref[RowOptions], _Seat] = OrderedDict()

    def wants(self, row: Row) -> bool:
        return row.options.penalty != Penalty()

    def apply(self, logits: Tensor, rows: Sequence[Row]) -> None:
        device = logits.device
        tallies = self._table.index_select(0, upload_indices(self._count(rows), device))
        penalties = torch.tensor([row.options.penalty for row in rows], dtype=torch.float32)
        repetition, presence, frequency = upload(penalties, device).split_with_sizes([1] * 3, 1)
        numbers = upload_indices([row.number for row in rows], device)
        scores = logits.index_select(0, numbers)
        scaled = torch.where(scores < 0, scores * repetition, scores / repetition)
        scores = torch.where(tallies > 0, scaled, scores)
        scores.addcmul_(tallies >> 1, -frequency).addcmul_(tallies > 1, -presence)
        # Minus infinity is kept for tokens that must not be drawn.
        logits.index_copy_(0, numbers, scores.nan_to_num_(nan=-LIMIT))

    def _count(self, rows: Sequence[Row]) -> list[int]:
        """Bring the table up to date, and return each order's row of it."""
        vocab_size, device = self._table.shape[1], self._table.device
        numbers, cells = [], []
        for row in rows:
            seat, tokens = self._seat(row.options), row.history.tokens
            if not seat.counted:
                seat.counted = row.history.order.prompt_tokens
                prompt = torch.from_numpy(np.array(tokens[: seat.counted], np.int64))
                self._table[seat.number].zero_().index_fill_(0, upload(prompt, device), 1)
            cells += [seat.number * vocab_size + token for token in tokens[seat.counted :]]
            seat.counted = len(tokens)
            numbers.append(seat.number)
        twos = self._table.new_full([len(cells)], 2)
        self._table.view(-1).index_add_(0, upload_indices(cells, device), twos)
        return numbers

    def _seat(self, options: RowOptions) -> _Seat:
        seats, key = self._seats, ref(options)
        if key in seats:
            seats.move_to_end(key)
        elif len(seats) < len(self._table):
            seats[key] = _Seat(len(seats))
        else:
            seats[key] = _Seat(seats.popitem(last=False)[1].number)
        return seats[key]
