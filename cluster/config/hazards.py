"""The changes to a running cluster that an operator is warned of. This does no I/O."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from cluster.config.schema import Config


class Hazard(NamedTuple):
    """What an operator would not want to do by accident."""

    # A whole sentence.
    text: str
    removes_protection: bool = False


def shown(value: object) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)


def hazards(before: Config, after: Config) -> Iterator[Hazard]:
    new_models = after.by_model()
    for name, old in before.by_model().items():
        new = new_models.get(name)
        if not before.models and not after.models:
            new = after
        if new is None:
            yield Hazard(f"This removes the model {shown(name)}.")
        elif new.model != old.model:
            yield Hazard(f"This replaces the model {shown(old.model)} with {shown(new.model)}.")
        if new is not None and old.trusted_keys and not new.trusted_keys:
            text = f"This removes the check of signatures from the model {shown(name)}."
            yield Hazard(text, removes_protection=True)
    yield from map(Hazard, _other_main_model(before, after))
    for text in _lost_protection(before, after):
        yield Hazard(text, removes_protection=True)


def _other_main_model(before: Config, after: Config) -> Iterator[str]:
    """The main model's pools have plain names, and its workers announce no model's name."""
    old_models, new_models = before.by_model(), after.by_model()
    moved = [n for n in old_models if n in new_models and before.model_key(n) != after.model_key(n)]
    for name in moved:
        change = "becomes" if name == after.main_name else "is no longer"
        yield (
            f"The model {shown(name)} {change} the main model, which served_name names. "
            "That renames its pools, so it cannot serve until its new workers have loaded."
        )


def _lost_protection(before: Config, after: Config) -> Iterator[str]:
    if before.tenants and not after.tenants:
        yield "This removes authentication: with no tenants, the API needs no key."
    elif before.tenants and before.api.metrics_need_admin and not after.api.metrics_need_admin:
        yield "This removes authentication from the metrics, which will need no key."
    if before.router.https and not after.router.https:
        yield "This removes HTTPS: the API's port will take plain HTTP."
    if before.tls and not after.tls:
        yield "This removes TLS, by which routers and workers authenticate each other."
