"""logit_bias: a constant added to chosen tokens' logits."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from worker.engines.builtin.options.rows import Row
from worker.engines.builtin.upload import upload


def add_bias(logits: Tensor, rows: Sequence[Row]) -> None:
    """Change these rows of the step's float32 logits in place."""
    vocab_size, device = logits.shape[1], logits.device
    cells = np.concatenate([row.number * vocab_size + row.options.bias_tokens for row in rows])
    values = np.concatenate([row.options.bias_values for row in rows])
    logits.view(-1).index_add_(
        0, upload(torch.from_numpy(cells), device), upload(torch.from_numpy(values), device)
    )
