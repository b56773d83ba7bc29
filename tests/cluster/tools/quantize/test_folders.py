"""What is copied into the output folder, and how that folder is put in place."""

import json
import signal
from pathlib import Path

import pytest

from cluster.cli.quantize import _cleaning_up_on_signals
from cluster.tools.quantize.output_folder import OutputFolder
from cluster.tools.quantize.source_files import copy_source_files


def test_every_chat_template_is_carried_over(tmp_path):
    source, output = tmp_path / "source", tmp_path / "output"
    templates = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"
    (source / "additional_chat_templates").mkdir(parents=True)
    output.mkdir()
    config = {"model_type": "llama", "dtype": "bfloat16", "quantization_config": {}}
    for folder in (source, output):
        (folder / "config.json").write_text(json.dumps(config))
    for name in templates:
        (source / name).write_text(name)
    copy_source_files(source, output)
    assert tuple((output / name).read_text() for name in templates) == templates


def test_the_old_folder_comes_back_if_the_new_one_cannot_take_its_place(tmp_path, monkeypatch):
    (old := tmp_path / "out").mkdir()
    (old / "earlier").touch()
    output = OutputFolder(old, overwrite=True, inputs=[])

    def interrupt_the_new_one(path, target, rename=Path.rename):
        if "partial" in path.name:
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", interrupt_the_new_one)
    with pytest.raises(KeyboardInterrupt), output.writing():
        output.publish()
    assert set(tmp_path.rglob("*")) == {old, old / "earlier"}


def test_a_run_under_nohup_outlives_its_terminal():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with _cleaning_up_on_signals():
            assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGHUP, previous)
