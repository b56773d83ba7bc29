import pytest


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An operator's, and the working folder too."""
    (folder := tmp_path / "operator").mkdir()
    (folder / "key").touch()
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.chdir(folder)
    return folder
