"""Refuses a model that generates no text, which no engine can serve."""

import re
from pathlib import Path

from protocol.errors import SetupError
from protocol.model import read_model_json

# transformers names a class after its task. A bare encoder is known by its family.
_NO_TEXT = re.compile(
    r".*(Classification|MaskedLM|QuestionAnswering|MultipleChoice|PreTraining|RewardModel)"
    r"|.*(Bert|Roberta|Deberta(V2)?|Electra|MPNet|CLIP|Siglip|ViT)Model",
    re.IGNORECASE,
)


def check_generates_text(folder: Path) -> None:
    config = read_model_json(folder / "config.json")
    names = config.get("architectures")
    if isinstance(names, list) and names and all(_NO_TEXT.fullmatch(str(n)) for n in names):
        raise SetupError(f"model: {names[0]} generates no text, so no engine can serve it")
    if config.get("is_encoder_decoder"):
        raise SetupError("model: it is an encoder-decoder model, which no engine can serve")
