"""What a tokeniser's normaliser, pre-tokeniser or decoder does, as its file would say it."""

import json
from collections.abc import Iterator
from typing import Any

Step = dict[str, Any]


def steps_of(component: Any) -> Iterator[Step]:
    if component is not None:
        yield from _flattened(json.loads(component.__getstate__()))


def _flattened(step: Step) -> Iterator[Step]:
    if step["type"] != "Sequence":
        yield step
    for kind in ("normalizers", "pretokenizers", "decoders"):
        for inner in step.get(kind, ()):
            yield from _flattened(inner)
