"""What a tool's schema allows for each parameter. The schema is the client's, of any shape."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any
from urllib.parse import unquote

# A look-up runs on the event loop. References can form cycles, or fan out without end.
_MAX_STEPS = 500
_MAX_DEPTH = 32
_MAX_LISTED_VALUES = 1000
_VALUES_PER_STEP = 10
_KINDS = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_STRING_LIMITS = {"pattern", "format", "minLength", "maxLength", "not", "if"}
_IMPLIED_KINDS = {"properties": "object", "items": "array", "pattern": "string"}

# The keys that lead from the arguments to a value. None stands for any element of an array.
Path = tuple[str | None, ...]


def kind_of(value: Any) -> str:
    return _KINDS[type(value)]


@dataclass(frozen=True, slots=True)
class Allowed:
    # JSON's types, with integers among the numbers. Empty if the schema does not say.
    kinds: frozenset[str] = frozenset()
    # The only strings allowed, if the schema lists them.
    strings: frozenset[str] | None = None
    # The schema may ask more of a string than this class can tell.
    limits_strings: bool = False

    def allows_string(self, text: str) -> bool:
        return "string" in self.kinds and (self.strings is None or text in self.strings)


ANYTHING = Allowed()
_UNKNOWN = Allowed(limits_strings=True)
_NOT_STRINGS = frozenset(_KINDS.values()) - {"string"}


def _both(a: Allowed, b: Allowed) -> Allowed:
    listed = [each.strings for each in (a, b) if each.strings is not None]
    return Allowed(
        a.kinds & b.kinds or a.kinds or b.kinds,
        frozenset.intersection(*listed) if listed else None,
        a.limits_strings or b.limits_strings,
    )


def _either(a: Allowed, b: Allowed) -> Allowed:
    listed = [each.strings for each in (a, b) if "string" in each.kinds]
    is_listed = listed and None not in listed
    strings = frozenset().union(*filter(None, listed)) if is_listed else None
    if strings and len(strings) > _MAX_LISTED_VALUES:
        return Allowed(a.kinds | b.kinds, None, limits_strings=True)
    kinds = (a.kinds or _NOT_STRINGS) | (b.kinds or _NOT_STRINGS) if a.kinds or b.kinds else a.kinds
    return Allowed(kinds, strings, a.limits_strings or b.limits_strings)


class ParameterTypes:
    def __init__(self, schema: Mapping[str, Any] | None) -> None:
        self._root = schema or {}
        self._known: dict[Path, Allowed | None] = {}
        self._steps = self._depth = 0

    def of(self, key: str) -> Allowed:
        return self.at((key,))

    def at(self, path: Path) -> Allowed:
        return self._look_up(path) or ANYTHING

    def may_have(self, key: str) -> bool:
        return not self._root.get("properties") or self._look_up((key,)) is not None

    def _look_up(self, path: Path) -> Allowed | None:
        if path not in self._known:
            self._steps = 0
            self._known[path] = self._walk(self._root, partial(self._member, path))
        return self._known[path]

    def _member(self, path: Path, schema: Mapping[str, Any]) -> Allowed | None:
        listed = schema.get("properties")
        own = listed.get(path[0]) if isinstance(listed, dict) else None
        others = "items" if path[0] is None else "additionalProperties"
        if own is None and not isinstance(own := schema.get(others), dict):
            return None
        return self._walk(own, partial(self._member, path[1:]) if path[1:] else _stated) or ANYTHING

    def _walk(
        self, schema: Any, read: Callable[[Mapping[str, Any]], Allowed | None]
    ) -> Allowed | None:
        """Combines what `read` finds in a schema and in all that the schema is made of."""
        self._steps += 1
        if self._steps > _MAX_STEPS or self._depth > _MAX_DEPTH:
            return _UNKNOWN
        if not isinstance(schema, dict):
            return None

        def within(parts: Any) -> Iterable[Allowed | None]:
            for part in parts if isinstance(parts, list) else ():
                yield self._walk(part, read)
                if self._steps > _MAX_STEPS:
                    yield _UNKNOWN
                    return

        if isinstance(values := schema.get("enum"), list):
            self._steps += min(len(values), _MAX_LISTED_VALUES) // _VALUES_PER_STEP
        self._depth += 1
        found = [read(schema), *within(schema.get("allOf"))]
        if isinstance(reference := schema.get("$ref"), str):
            found += within([self._resolve(reference)])
        for keyword in ("anyOf", "oneOf"):
            if choices := list(filter(None, within(schema.get(keyword)))):
                found.append(reduce(_either, choices))
        self._depth -= 1
        stated = list(filter(None, found))
        if not stated:
            return None
        allowed = reduce(_both, stated)
        # OpenAPI's way to allow null.
        if read is _stated and schema.get("nullable") is True and allowed.kinds:
            return replace(allowed, kinds=allowed.kinds | {"null"})
        return allowed

    def _resolve(self, reference: str) -> Any:
        target: Any = self._root
        anchor, *path = unquote(reference[:1024]).split("/")
        for step in path:
            if isinstance(target, dict):
                target = target.get(step.replace("~1", "/").replace("~0", "~"))
            elif isinstance(target, list) and step.isdecimal() and int(step) < len(target):
                target = target[int(step)]
            else:
                return None
        return target if anchor == "#" else None


def _stated(schema: Mapping[str, Any]) -> Allowed:
    is_limited = any(keyword in schema for keyword in _STRING_LIMITS)
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list) and values:
        kinds = frozenset(map(kind_of, values[:_MAX_LISTED_VALUES]))
        if len(values) > _MAX_LISTED_VALUES:
            return Allowed(kinds, limits_strings=True)
        return Allowed(kinds, frozenset(v for v in values if isinstance(v, str)), is_limited)
    stated = schema.get("type") or [kind for key, kind in _IMPLIED_KINDS.items() if key in schema]
    names = stated[:16] if isinstance(stated, list) else [stated]
    names = ["number" if name == "integer" else name for name in names]
    return Allowed(frozenset(kind for kind in _KINDS.values() if kind in names), None, is_limited)
