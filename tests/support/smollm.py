"""The real model. It is downloaded on first use."""

from functools import cache

from cluster.config.model_files import resolve_model
from tests.support.needs import require_marker

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def smollm_folder(*, weights=False):
    require_marker("model")
    return _fetch(weights)


@cache
def _fetch(weights):
    return resolve_model(SMOLLM, None).folder(weights=weights)
