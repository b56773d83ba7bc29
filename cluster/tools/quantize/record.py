"""What a quantised folder says about how it was made. It holds no text of any prompt."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, Self

from cluster.tools.quantize.samples import Samples
from cluster.tools.verify.tally import Figures
from cluster.tools.verify.thresholds import Thresholds, small_sample_note
from protocol.model import ModelSource

RECORD_FILE = "baton_quantize.json"
_LIBRARIES = ("baton-serve", "nvidia-modelopt", "torch", "transformers")


@dataclass(frozen=True)
class Source:
    model: str
    # None for a folder, which only its digests identify.
    revision: str | None
    weights_sha256: dict[str, str]

    @classmethod
    def of(cls, model: ModelSource, folder: Path) -> Self:
        digests = {}
        for path in sorted(folder.glob("*.safetensors")):
            with path.open("rb") as file:
                digests[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
        return cls(model.name, model.revision or None, digests)


@dataclass(frozen=True)
class Recipe:
    format: str
    kv_cache_dtype: str | None
    # Of the original model, and of the layers that stay unquantised.
    dtype: str
    max_prompt_tokens: int
    model_optimizer: dict[str, Any]


@dataclass(frozen=True)
class PromptSummary:
    # None for the built-in prompts.
    file: str | None
    calibration_prompts: int
    calibration_tokens: int
    # Of the token ids, so that two runs can be seen to have had the same.
    calibration_sha256: str
    held_out_prompts: int
    cut_prompts: int

    @classmethod
    def of(cls, file: Path | None, samples: Samples) -> Self:
        return cls(
            file.name if file else None,
            len(samples.calibration),
            sum(map(len, samples.calibration)),
            hashlib.sha256(json.dumps(samples.calibration).encode()).hexdigest(),
            len(samples.held_out),
            samples.cut_prompts,
        )


@dataclass
class Record:
    """Its fields are the keys of the file."""

    source: Source
    recipe: Recipe
    prompts: PromptSummary
    thresholds: Thresholds
    accuracy: Figures
    versions: dict[str, str] = field(init=False)
    notes: list[str] = field(init=False)
    failures: list[str] = field(init=False)
    passed: bool = field(init=False)

    def __post_init__(self) -> None:
        self.versions = {name: metadata.version(name) for name in _LIBRARIES}
        self.notes = list(filter(None, [small_sample_note(self.accuracy)]))
        self.failures = self.thresholds.breaches(self.accuracy)
        self.passed = not self.failures

    def write(self, folder: Path) -> None:
        (folder / RECORD_FILE).write_text(json.dumps(asdict(self), indent=2) + "\n")
