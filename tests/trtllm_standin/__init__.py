"""A strict stand-in for TensorRT-LLM, with the traps of the real one. It needs no GPU.

Put one of `VARIANTS`' folders, and the repository's root, on the path: `tensorrt_llm` then imports.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

VARIANTS = {"1.2": Path(__file__).parent / "v1_2", "1.3": Path(__file__).parent / "v1_3"}


@contextmanager
def installed(line: str) -> Iterator[None]:
    """Within it, `tensorrt_llm` is that release line's stand-in, even if the library is there."""
    hidden = _take_modules()
    sys.path.insert(0, str(VARIANTS[line]))
    try:
        yield
    finally:
        sys.path.remove(str(VARIANTS[line]))
        _take_modules()
        sys.modules.update(hidden)


def _take_modules() -> dict:
    names = [name for name in sys.modules if name.partition(".")[0] == "tensorrt_llm"]
    return {name: sys.modules.pop(name) for name in names}
