"""Finds where an unknown key of the configuration was meant to go."""

import difflib
from collections.abc import Collection, Iterator

from msgspec import inspect

# vLLM's names for keys that Baton calls something else.
_VLLM_NAMES = {
    "served_model_name": "served_name",
    "max_model_len": "max_context_tokens",
    "block_size": "block_tokens",
    "kv_cache_dtype": "kv_dtype",
    "tensor_parallel_size": "tensor_parallel",
    "pipeline_parallel_size": "pipeline_parallel",
    "max_num_seqs": "max_sequences",
    "max_num_batched_tokens": "step_tokens",
    "max_loras": "max_loaded_adapters",
    "max_lora_rank": "max_adapter_rank",
    "lora_modules": "adapters",
    "api_key": "api_key_env",
}
_MAX_PLACES = 3


def hint_for(key: str, known: Collection[str], root: inspect.Type) -> str:
    """What to tell someone who put `key` in a section whose keys are `known`."""
    if (name := _own_name(key)) in known:
        return f"did you mean {name!r}?"
    if places := places_of(key, root):
        return f"it belongs {' or '.join(map(_describe, places))}"
    nearest = difflib.get_close_matches(key, known, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"known: {', '.join(known)}"


def places_of(key: str, root: inspect.Type) -> list[str]:
    """The paths of the keys that Baton or vLLM calls by this name."""
    places = [path for path in _paths(root, "") if f".{path}".endswith(f".{_own_name(key)}")]
    # Each model has the top level's keys again, which would say everything twice.
    return ([path for path in places if not path.startswith("models.")] or places)[:_MAX_PLACES]


def _own_name(key: str) -> str:
    name = key.replace("-", "_")
    return _VLLM_NAMES.get(name, name)


def _describe(path: str) -> str:
    return f"at {path}" if "." in path else f"at the top level, as {path}"


def _paths(kind: inspect.Type, prefix: str) -> Iterator[str]:
    """Every key's path. NAME stands for a key that the user chooses, and N for a list's index."""
    match kind:
        case inspect.UnionType():
            for option in kind.types:
                yield from _paths(option, prefix)
        case inspect.DictType():
            yield from _paths(kind.value_type, f"{prefix}NAME.")
        case inspect.ListType():
            yield from _paths(kind.item_type, f"{prefix}N.")
        case inspect.StructType():
            yield from (prefix + field.encode_name for field in kind.fields)
            for field in kind.fields:
                yield from _paths(field.type, f"{prefix}{field.encode_name}.")
