"""The model families that the engine runs, each in a file of its own. Free of torch."""

from worker.engines.builtin.families.family import Family
from worker.engines.builtin.families.granite import Granite
from worker.engines.builtin.families.granite_moe import GraniteMoe
from worker.engines.builtin.families.llama import Llama
from worker.engines.builtin.families.mistral import Mistral
from worker.engines.builtin.families.mixtral import Mixtral
from worker.engines.builtin.families.qwen2 import Qwen2
from worker.engines.builtin.families.qwen3 import Qwen3
from worker.engines.builtin.families.qwen3_moe import Qwen3Moe

# By the model_type of config.json.
FAMILIES: dict[str, type[Family]] = {
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "llama": Llama,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
}
