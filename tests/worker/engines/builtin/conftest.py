import asyncio
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

# Read as each kernel is defined, so it is set before anything here can import Triton.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import triton.language as tl
from triton.runtime import JITFunction, interpreter

from tests.support.tiny_models import save_byte_tokenizer, save_tiny_model
from tests.worker.engines.builtin.replies import DEVICES, Bench

_TORCH_TYPES = {"fp8e4nv": torch.float8_e4m3fn, "fp16": torch.float16, "fp32": torch.float32}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory: pytest.TempPathFactory) -> Callable[[str], Path]:
    """A family's tiny checkpoint, shared between tests: do not change its files."""
    return cache(lambda family: save_tiny_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(autouse=not torch.cuda.is_available())
def _working_interpreter(monkeypatch: pytest.MonkeyPatch) -> None:
    patch_tensor = interpreter._patch_lang_tensor
    convert_others = interpreter._convert_float
    splat = interpreter.InterpreterBuilder.create_splat
    interpreted = cache(interpreter.InterpretedFunction)

    def patch_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def call_interpreted(self, *args, **kwargs):
        return interpreted(self.fn)(*args, **kwargs)

    def convert_float(values, source, target, rounding):
        if tl.float8e4nv not in (source, target):
            return convert_others(values, source, target, rounding)
        converted = torch.tensor(values).contiguous().view(_TORCH_TYPES[source.name])
        return converted.to(_TORCH_TYPES[target.name]).view(torch.uint8).numpy()

    def splat_keeping_type(self, shape, scalar):
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, tl.int1)
        return splat(self, shape, scalar)

    def argmax_of_any_row(values, **options):
        return np.argmax(np.where(np.isnan(values), -np.inf, values), **options)

    # Triton 3.9's raises an error for a row of nothing but NaN, where a GPU gives some index.
    monkeypatch.setattr(np, "nanargmax", argmax_of_any_row)
    # It broadcasts a comparison of two integers as an integer, which Triton 3.9 refuses as a mask.
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_splat", splat_keeping_type)
    # Its own rounding to FP8 is not to the nearest even, as the hardware's is.
    monkeypatch.setattr(interpreter, "_convert_float", convert_float)
    # Triton 3.6 takes a loop bound as int() of a 1-D array, which numpy 2.4 refuses.
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_with_index)
    # Another folder's tests may have imported Triton first, through transformers. Its own library
    # (tl.sum and the like) is then defined for the compiler.
    monkeypatch.setattr(JITFunction, "__call__", call_interpreted)


@pytest.fixture(autouse=not torch.cuda.is_available())
def _quicker_interpreter(monkeypatch: pytest.MonkeyPatch) -> None:
    """It patches all of Triton's language at each call within a kernel. Once a launch is enough."""
    launch = interpreter.InterpretedFunction.run
    patched_modules = set()

    def launch_afresh(self, *args, **kwargs):
        patched_modules.clear()
        return launch(self, *args, **kwargs)

    def call(self, *args, **kwargs):
        if self.fn.__module__ not in patched_modules:
            patched_modules.add(self.fn.__module__)
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*args, **kwargs)

    monkeypatch.setattr(interpreter.InterpretedFunction, "run", launch_afresh)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)


@pytest.fixture(scope="session", **DEVICES)
def bench(request, tmp_path_factory):
    """A tiny model with a tokeniser, on each device there is."""
    folder = save_byte_tokenizer(save_tiny_model(tmp_path_factory.mktemp("bench"), "llama"))
    bench = asyncio.run(Bench(folder, gpus=request.param).open())
    yield bench
    bench.runner.close()
