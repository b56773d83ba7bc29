"""The names and features of one model. Any thread may ask."""

import time
from collections.abc import Sequence

from protocol.errors import RequestError
from protocol.worker_pb2 import Feature, Hello
from router.dispatch.dispatcher import Dispatcher
from router.generation.options import Json
from router.settings import RouterSpec


def not_served(name: str, names: Sequence[str]) -> RequestError:
    others = f"there is {', '.join(names)}" if names else "this key may use no model"
    message = f"the model {name[:200]!r} is not served here; {others}"
    return RequestError(message, status=404, param="model", code="model_not_found")


class Catalog:
    def __init__(self, spec: RouterSpec, dispatcher: Dispatcher) -> None:
        self.served_name = spec.served_name
        self.set_aliases(spec.api.model_aliases)
        self.configured_adapters = spec.adapters
        self._dispatcher = dispatcher
        self._description = {
            "object": "model",
            "created": int(time.time()),
            "owned_by": "baton",
            "max_model_len": spec.max_context_tokens,
        }

    def set_aliases(self, aliases: Sequence[str]) -> None:
        self.own_names = list(dict.fromkeys([self.served_name, *aliases]))

    def names(self) -> list[str]:
        if hellos := self._hellos():
            return [*self.own_names, *sorted({name for each in hellos for name in each.adapters})]
        return [*self.own_names, *self.configured_adapters]

    def adapter(self, model: str | None) -> str:
        """The id of the adapter that a request's `model` names; empty for the model itself."""
        if not model or model in self.own_names:
            return ""
        # Copied in one step, as the event loop may be changing it.
        groups = self._dispatcher.fleet.groups.copy().values()
        if ids := {own for each in groups if (own := each.current_adapter_ids.get(model))}:
            # While an adapter is being replaced, requests use the one that most workers have.
            return max(
                sorted(ids),
                key=lambda id_: sum(len(g.members) for g in groups if id_ in g.adapters),
            )
        if model in self.names():
            return model
        raise not_served(model, [self.served_name])

    def describe(self, name: str) -> Json:
        return {"id": name, **self._description}

    def all_workers_have(self, feature: Feature) -> bool:
        return all(feature in hello.features for hello in self._hellos())

    def _hellos(self) -> list[Hello]:
        # Copied in one step, as the event loop may be changing it.
        workers = self._dispatcher.workers.copy().values()
        return [worker.hello for worker in workers if not worker.mismatch]
