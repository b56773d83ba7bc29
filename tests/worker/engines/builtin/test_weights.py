import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.worker.engines.builtin.helpers import (
    GREEDY,
    KERNEL_DEVICE,
    error_over_mixed_steps,
    make_spec,
    one_line_error,
    write_config,
)
from worker.engines.builtin.runner import BuiltinRunner
from worker.engines.builtin.weight_sources import RandomWeights
from worker.engines.paged.runner import Chunk

NAME = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model")


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: t for name, t in tensors.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()


def test_a_sharded_checkpoint(tiny, folder):
    shard(folder)
    runner = BuiltinRunner(make_spec(folder))
    assert error_over_mixed_steps(runner.logits, tiny("llama"), [20], 4, 512, 8) < 1e-4


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (None, "no tensor"),
        (torch.ones(64, 32), r"shape \[64, 32\].*\[32, 64\]"),
        (torch.ones(32, 64, dtype=torch.int8), "quantised"),
        (torch.ones(32, 64).fill_diagonal_(math.nan), "NaN"),
    ],
)
def test_a_bad_tensor_is_named(folder, tensor, cause):
    tensors = load_file(folder / "model.safetensors") | {NAME: tensor}
    kept = {name: t.clone() for name, t in tensors.items() if t is not None}
    save_file(kept, folder / "model.safetensors")
    with one_line_error(f"(?=.*{NAME}).*{cause}"):
        BuiltinRunner(make_spec(folder))


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("model-1.safetensors", lambda data: data[:-10], "cannot read.*model-1"),
        ("model-1.safetensors", lambda data: b"version 1\n", "cannot read.*model-1"),
        ("model-1.safetensors", None, "cannot read.*model-1"),
        ("model.safetensors.index.json", lambda data: b"{}", "weight_map"),
        ("model.safetensors.index.json", None, "no model.safetensors"),
    ],
)
def test_a_bad_file_is_named(folder, file, damage, cause):
    shard(folder)
    if damage:
        (folder / file).write_bytes(damage((folder / file).read_bytes()))
    else:
        (folder / file).unlink()
    with one_line_error(cause):
        BuiltinRunner(make_spec(folder))


def test_random_weights_need_only_a_config_and_keep_a_deep_model_in_range(tmp_path):
    write_config(tmp_path, model_type="qwen2", num_hidden_layers=40)
    spec = make_spec(tmp_path, weights="random", dtype="float16")
    chunks = [Chunk(list(range(9)), 0, [0, 1, 2], GREEDY)]
    logits = BuiltinRunner(spec).logits(chunks)
    assert 0.5 < logits.std() < 2
    assert torch.equal(logits, BuiltinRunner(spec).logits(chunks))


def test_random_weights_depend_on_the_name_and_not_on_the_device():
    first, again, other = torch.empty(3, 256, 300)
    again = again.to(KERNEL_DEVICE)
    for name, out in (("a.weight", first), ("a.weight", again), ("b.weight", other)):
        RandomWeights().fill(name, out)
    assert torch.equal(first, again.cpu())
    assert first.var() == pytest.approx(1 / 300, rel=0.02)
    assert torch.stack([first.flatten(), other.flatten()]).corrcoef()[0, 1].abs() < 0.02
