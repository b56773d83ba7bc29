"""What is served here. Any thread may ask."""

import time

from protocol.errors import RequestError
from protocol.worker_pb2 import Feature, Hello
from router.dispatch.dispatcher import Dispatcher
from router.generation.options import Json
from router.settings import RouterSpec


class Catalog:
    def __init__(self, spec: RouterSpec, dispatcher: Dispatcher) -> None:
        self.served_name = spec.served_name
        self._own_names = list(dict.fromkeys([spec.served_name, *spec.api.model_aliases]))
        self._dispatcher = dispatcher
        self._description = {
            "object": "model",
            "created": int(time.time()),
            "owned_by": "baton",
            "max_model_len": spec.max_context_tokens,
        }

    def names(self) -> list[str]:
        adapters = {name for hello in self._hellos() for name in hello.adapters}
        return [*self._own_names, *sorted(adapters)]

    def adapter(self, model: str | None) -> str:
        """The adapter that a request's `model` names; empty for the model itself."""
        if not model or model in self._own_names:
            return ""
        if model in (names := self.names()):
            return model
        message = f"the model {model[:200]!r} is not served here; there is {', '.join(names)}"
        raise RequestError(message, status=404, param="model", code="model_not_found")

    def describe(self, model: str) -> Json:
        self.adapter(model)
        return {"id": model or self.served_name, **self._description}

    def all_workers_have(self, feature: Feature) -> bool:
        return all(feature in hello.features for hello in self._hellos())

    def _hellos(self) -> list[Hello]:
        # Copied in one step, as the event loop may be changing it.
        workers = self._dispatcher.workers.copy().values()
        return [worker.hello for worker in workers if not worker.mismatch]
