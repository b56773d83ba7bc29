"""The real model. It is downloaded on first use."""

from functools import cache

from cluster.config.model_files import resolve_model

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@cache
def smollm_folder(*, weights=False):
    return resolve_model(SMOLLM, None).folder(weights=weights)
