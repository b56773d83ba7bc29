"""One run of `baton quantize`, from its flags to a folder."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cluster.config.model_files import resolve_model
from cluster.console import note
from cluster.tools.quantize import accuracy, model_optimizer
from cluster.tools.quantize.formats import default_thresholds
from cluster.tools.quantize.output import Outcome
from cluster.tools.quantize.output_folder import OutputFolder
from cluster.tools.quantize.record import RECORD_FILE, PromptSummary, Recipe, Record, Source
from cluster.tools.quantize.samples import check_count, split_prompts
from cluster.tools.quantize.signing import Signer
from cluster.tools.quantize.source_files import copy_source_files, read_unquantized_config
from cluster.tools.verify.builtin_prompts import builtin_prompts
from cluster.tools.verify.connection import Refused
from cluster.tools.verify.prompt import Prompt
from cluster.tools.verify.prompt_file import read_prompts
from cluster.tools.verify.transformers_loading import Checkpoint, failures_as, load_checkpoint
from protocol.errors import SetupError
from protocol.model import ModelLimits


@dataclass(frozen=True)
class Quantization:
    """The fields are named as the flags are."""

    model: str
    revision: str | None
    format: str
    kv_cache_dtype: str | None
    output: Path
    overwrite: bool
    prompts: Path | None
    calibration_prompts: int
    max_prompt_tokens: int
    sign: Path | None
    # The thresholds that were set one by one.
    overrides: Mapping[str, Any] = field(default_factory=dict)

    def run(self) -> Outcome:
        """Everything that can be checked without the weights is checked first."""
        inputs = filter(None, (Path(self.model).expanduser(), self.prompts, self.sign))
        output = OutputFolder(
            self.output, overwrite=self.overwrite, inputs=filter(Path.exists, inputs)
        )
        prompts = read_prompts(self.prompts) if self.prompts else builtin_prompts()
        check_count(prompts)
        model_optimizer.check_machine(self.format, self.kv_cache_dtype)
        signer = Signer(self.sign) if self.sign else None
        with output.writing() as folder:
            record = self._write_checkpoint(prompts, folder)
            record.write(folder)
            # safetensors makes files that only their owner can read, and workers may be others.
            for path in folder.glob("*.safetensors"):
                path.chmod((folder / RECORD_FILE).stat().st_mode)
            if not record.passed:
                return Outcome(record, output.set_aside(), is_signed=False)
            if signer:
                signer.sign(folder)
            return Outcome(record, output.publish(), is_signed=bool(signer))

    def _write_checkpoint(self, prompts: list[Prompt], folder: Path) -> Record:
        source = resolve_model(self.model, self.revision)
        if self.revision and not source.revision:
            raise SetupError(f"--revision is for a model on the Hub, and {self.model} is a folder")
        config = read_unquantized_config(source.folder())
        # Engines run the unquantised layers in 16 bits, whatever the original was saved in.
        is_float16 = "float16" in (config.get("dtype"), config.get("torch_dtype"))
        dtype = "float16" if is_float16 else "bfloat16"
        context_tokens = ModelLimits.read(source.folder()).max_context_tokens
        max_tokens = min(self.max_prompt_tokens, context_tokens or self.max_prompt_tokens)

        note(f"Loading {self.model!r} with transformers")
        checkpoint = load_checkpoint(source.name, source.revision or None, None, dtype, None)
        model = checkpoint.model
        samples = split_prompts(
            prompts, lambda each: _tokenize(checkpoint, each), max_tokens, self.calibration_prompts
        )
        recipe = model_optimizer.build_recipe(model, self.format, self.kv_cache_dtype)
        with failures_as("transformers could not run the model"):
            original = accuracy.score_prompts(model, samples.held_out, "original")
            model_optimizer.calibrate(model, recipe, samples.calibration)
            quantized = accuracy.score_prompts(model, samples.held_out, "quantised")

        note("Writing the checkpoint")
        model_optimizer.export(model, folder)
        copy_source_files(checkpoint.folder, folder)
        thresholds = default_thresholds(self.format, self.kv_cache_dtype)
        thresholds = replace(thresholds, **self.overrides)
        return Record(
            Source.of(source, checkpoint.folder),
            Recipe(self.format, self.kv_cache_dtype, dtype, max_tokens, recipe),
            PromptSummary.of(self.prompts, samples),
            thresholds,
            accuracy.compare(quantized, original, thresholds.near_tie),
        )


def _tokenize(checkpoint: Checkpoint, prompt: Prompt) -> list[int]:
    try:
        return checkpoint.tokenize(prompt)
    except Refused as error:
        if not prompt.text:
            raise SetupError(f"{prompt.name}: {error}") from None
        return checkpoint.tokenize(replace(prompt, messages=[]))
