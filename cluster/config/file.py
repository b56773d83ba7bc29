"""Reads the configuration as people write it, and says in one line what is wrong with it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml
from msgspec import inspect

from cluster.config.misplaced_keys import hint_for
from cluster.config.schema import Config
from protocol.errors import SetupError
from protocol.settings import Settings
from protocol.text_file import decode_text, line_error

S = TypeVar("S", bound=Settings)

MAX_FILE_BYTES = 1 << 20
_EXCERPT_CHARS = 30
_ROLES = ("prefill", "decode")


def read_config(path: Path | None) -> Config:
    """The configuration in a YAML or JSON file; with no file, the defaults."""
    if path is None:
        return Config()
    document = read_yaml(path)
    try:
        return parse_config(document)
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from None


def parse_config(document: object) -> Config:
    """Null and empty sections stand for their defaults; numbers may be quoted."""
    if not isinstance(document, Mapping | None):
        raise SetupError("the configuration must be a mapping of keys to values")
    document = _with_roles(document or {})
    if isinstance(models := document.get("models"), Mapping):
        document["models"] = {
            name: _with_roles(each) if isinstance(each, Mapping) else each
            for name, each in models.items()
        }
    return convert(document, Config)


def convert(document: object, settings_type: type[S]) -> S:
    if not isinstance(document, Mapping):
        raise SetupError("the top level must be a mapping of keys to values")
    root = inspect.type_info(settings_type)
    try:
        settings: S = _convert(document, root, "")
    except _UnknownKey as unknown:
        path, key, known = unknown.args
        raise SetupError(f"unknown key {path + key!r}; {hint_for(key, known, root)}") from None
    return settings


def override(
    config: Config, keys: Mapping[str, Any], router: Mapping[str, Any], workers: Mapping[str, Any]
) -> Config:
    """Applies command-line flags, where None means not given. `workers` maps roles to counts."""
    document = msgspec.to_builtins(config)
    if keys.get("model") not in (None, config.model):
        # The file's revision is a commit of the model that the flag replaces.
        document["revision"] = None
    document |= {key: value for key, value in keys.items() if value is not None}
    document["router"] |= {key: value for key, value in router.items() if value is not None}
    for section in (document, *document["models"].values()):
        for role, count in workers.items():
            if count is not None and section.get("pools"):
                _fix_workers(section["pools"], role, count)
    return parse_config(document)


def _fix_workers(pools: dict[str, Any], role: str, count: int) -> None:
    of_role = [pool for pool in pools.values() if pool["role"] == role]
    if len(of_role) > 1 or (not of_role and role in pools):
        raise SetupError(
            f"--{role} cannot tell which pool is meant; "
            "set min_replicas for that pool in the configuration file instead"
        )
    pool = of_role[0] if of_role else pools.setdefault(role, {"role": role})
    pool |= {"min_replicas": count, "max_replicas": count}


def read_text(path: Path, limit_bytes: int, contents: str) -> str:
    """`contents` says in an error message what sort of file has that limit."""
    try:
        with path.open("rb") as file:
            data = file.read(limit_bytes + 1)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limit_bytes:
        raise SetupError(f"{path} is over {limit_bytes >> 20} MiB, the limit for {contents}")
    return decode_text(path, data)


def read_yaml(path: Path) -> object:
    return parse_yaml(read_text(path, MAX_FILE_BYTES, "a configuration file or profile"), path)


def parse_yaml(text: str, path: Path) -> object:
    """`path` says in an error message where the text is from."""
    try:
        documents = [each for each in yaml.load_all(text, _Loader) if each is not None]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line, cause = (mark.line + 1 if mark else 1), str(error.problem)
        if mark and isinstance(error, yaml.scanner.ScannerError | yaml.parser.ParserError):
            # As a Python literal, the excerpt shows tabs and no-break spaces.
            excerpt = text[max(0, mark.index - _EXCERPT_CHARS) : mark.index + 1]
            cause = f"invalid YAML at the end of {excerpt!r}: {cause}"
        raise line_error(path, line, cause) from None
    except yaml.reader.ReaderError as error:
        cause = f"YAML does not allow the control character U+{error.character:04X}"
        raise line_error(path, text.count("\n", 0, error.position) + 1, cause) from None
    except (RecursionError, ValueError, TypeError) as error:
        raise SetupError(f"{path} cannot be read as YAML: {error}") from None
    if len(documents) > 1:
        raise SetupError(f"{path} holds {len(documents)} YAML documents, but must hold only one")
    return documents[0] if documents else None


class _UnknownKey(Exception):
    """Its arguments are the section's path, the key, and the keys that the section does have."""


class _Loader(yaml.SafeLoader):
    """Refuses recursive anchors, and repeated keys, of which PyYAML silently keeps the last."""

    def scan_to_next_token(self) -> None:
        # YAML allows tabs inside braces, as in tab-indented JSON, but PyYAML skips only spaces.
        super().scan_to_next_token()
        while self.flow_level and self.peek() == "\t":
            self.forward()
            super().scan_to_next_token()

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        is_alias, mark = self.check_event(yaml.AliasEvent), self.get_mark()
        node = super().compose_node(parent, index)
        # A node's end is noted once all of it has been read.
        if is_alias and node.end_mark is None:
            raise yaml.MarkedYAMLError(problem="an anchor refers to itself", problem_mark=mark)
        return node

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> str:
        # JSON escapes a character above U+FFFF as a surrogate pair, which PyYAML leaves unjoined.
        text = super().construct_scalar(node)
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if key.value in seen:
                problem = f"the key {key.value!r} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def _with_roles(section: Mapping[Any, Any]) -> dict[Any, Any]:
    if not isinstance(pools := section.get("pools"), Mapping):
        return dict(section)
    return {**section, "pools": {name: _with_role(name, p) for name, p in pools.items()} or None}


def _with_role(name: object, pool: object) -> object:
    if name in _ROLES and isinstance(pool, Mapping | None):
        return {"role": name, **(pool or {})}
    return pool or {}


def _convert(value: object, kind: inspect.Type, path: str) -> Any:
    """Sections are converted one by one, as msgspec's own errors leave out a mapping's keys."""
    options = kind.types if isinstance(kind, inspect.UnionType) else (kind,)
    options = tuple(each for each in options if not isinstance(each, inspect.NoneType))
    for option in options:
        match option:
            case inspect.StructType() if isinstance(value, Mapping):
                return _convert_section(value, option, path)
            case inspect.DictType() if isinstance(value, Mapping):
                return {
                    str(key): _convert_entry(each, option.value_type, f"{path}{key}.")
                    for key, each in value.items()
                }
            case inspect.ListType() if isinstance(value, list):
                return [
                    _convert(each, option.item_type, f"{path}{index}.")
                    for index, each in enumerate(value)
                ]
            case inspect.StrType() if type(value) is int and len(options) == 1:
                return str(value)
            case inspect.LiteralType() if value not in option.values and len(options) == 1:
                choices = ", ".join(map(str, option.values))
                raise SetupError(f"{path[:-1]} is {value!r}, but must be one of: {choices}")
    return value


def _convert_entry(value: object, kind: inspect.Type, path: str) -> Any:
    """Converts one value of a mapping whose keys the user chooses, such as `pools`."""
    if value is None and isinstance(kind, inspect.StructType):
        value = {}
    # YAML has already read `on` as true and `1.10` as 1.1, so what was typed is lost.
    if isinstance(kind, inspect.StrType) and isinstance(value, bool | float):
        raise SetupError(f"{path[:-1]} must be text: put its value in quotes")
    return _convert(value, kind, path)


def _convert_section(section: Mapping[Any, Any], kind: inspect.StructType, path: str) -> Any:
    types = {field.encode_name: field.type for field in kind.fields}
    for key in section:
        if key not in types:
            raise _UnknownKey(path, str(key), list(types))
    values = {
        key: _convert(value, types[key], f"{path}{key}.")
        for key, value in section.items()
        if value is not None
    }
    try:
        return msgspec.convert(values, kind.cls, strict=False)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        where = f"{path}{key}".rstrip(".`")
        raise SetupError(f"{where}: {problem}" if where else problem) from None
