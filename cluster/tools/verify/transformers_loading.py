"""Loads a reference model with transformers, and says in one line why it cannot."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
import transformers

from cluster.config.model_files import fetch_weights, resolve_model
from cluster.tools.verify.connection import Refused
from cluster.tools.verify.prompt import Prompt
from protocol.errors import SetupError
from protocol.model import read_model_json
from router.generation.messages import Message, for_template

_ERROR_CHARS = 300


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    tokenizer: Any
    model: Any

    def tokenize(self, prompt: Prompt) -> list[int]:
        if not prompt.messages:
            return list(self.tokenizer(prompt.text)["input_ids"])
        with failures_as("transformers cannot apply the chat template", Refused):
            encoded = self.tokenizer.apply_chat_template(
                for_template(msgspec.convert(prompt.messages, list[Message])),
                tools=prompt.tools,
                add_generation_prompt=True,
                return_dict=True,
            )
        return list(encoded["input_ids"])


def load_checkpoint(
    name: str, revision: str | None, adapter: str | None, dtype: str, device: str | None
) -> Checkpoint:
    """Without a `device`, the model is spread over all the GPUs, or else stays on the CPU."""
    if adapter and not importlib.util.find_spec("peft"):
        raise SetupError("--reference-adapter needs PEFT: pip install peft")
    with failures_as(f"--reference-device {device} cannot be used"):
        torch.zeros(1, device=device).item()
    source = resolve_model(name, revision)
    if source.revision:
        fetch_weights(source)
    library: Any = transformers
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    folder = source.folder(weights=True)
    read_model_json(folder / "config.json")
    # Given no class, AutoTokenizer guesses one from the model, which may rebuild the tokeniser.
    is_named = "tokenizer_class" in read_model_json(
        folder / "tokenizer_config.json", required=False
    )
    tokenizer_class = library.AutoTokenizer if is_named else library.PreTrainedTokenizerFast
    with failures_as(f"transformers cannot load {name!r}"):
        tokenizer = tokenizer_class.from_pretrained(folder, trust_remote_code=False)
        model, loading = library.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=getattr(torch, dtype),
            device_map=None if device else "auto",
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        # It would fill them at random.
        if missing := sorted(loading["missing_keys"]):
            raise SetupError(f"the model {name!r} lacks weights, such as {missing[0]}")
        model = model.to(device) if device else model
    if adapter:
        with failures_as(f"PEFT cannot load the adapter {adapter!r}"):
            peft = importlib.import_module("peft")
            model = peft.PeftModel.from_pretrained(model, adapter, torch_device=device)
    return Checkpoint(folder, tokenizer, model.eval())


@contextmanager
def failures_as(what: str, kind: type[SetupError] = SetupError) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except Exception as error:  # transformers, torch and chat templates raise all kinds
        cause = str(error).strip().partition("\n")[0][:_ERROR_CHARS] or type(error).__name__
        raise kind(f"{what}: {cause}") from None
