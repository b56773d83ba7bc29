"""Every model that a router serves, and which of them a request goes to."""

import asyncio
from collections.abc import Iterator, Mapping
from typing import Protocol

from protocol.errors import RequestError, SetupError
from protocol.logs import log
from protocol.rpc import Access
from router.generation.catalog import not_served
from router.generation.options import Json
from router.generation.request import ChatRequest, CompletionRequest
from router.served_model import ServedModel
from router.settings import RoutingSpec
from router.tenants.tenant import Tenant
from router.traffic import conversation_key, rank_sides

_LOAD_AGAIN_S = 30


class Caller(Protocol):
    """What routing reads from a request's transport, and what it notes there."""

    tenant: Tenant
    # The model that the request went to, and the name under `traffic` that led there, if any.
    model: ServedModel | None
    traffic_name: str

    @property
    def session_id(self) -> str | None: ...


class ModelDirectory:
    """Build it on the event loop that is to run it. Any thread may look a model up.

    A model that cannot be loaded is tried again later. It raises only if none can be loaded.
    """

    def __init__(self, spec: RoutingSpec, access: Access) -> None:
        self.spec = spec
        self._models = {each.served_name: ServedModel(each, access, spec) for each in spec.models}
        self.traffic: dict[str, dict[str, float]] = {}
        self.set_traffic(spec.traffic)
        errors = [error for each in self if (error := _try_to_load(each))]
        if len(errors) == len(self._models):
            raise errors[0]
        self._loading = [asyncio.create_task(_load_later(m)) for m in self if not m.is_loaded]

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models.values())

    def __getitem__(self, name: str) -> ServedModel:
        return self._models[name]

    def update(self, spec: RoutingSpec) -> None:
        """`spec` has the same models, with other live settings."""
        self.spec = spec
        for each in spec.models:
            self._models[each.served_name].update(each)
        self.set_traffic(spec.traffic)

    def set_traffic(self, traffic: Mapping[str, Mapping[str, float]]) -> None:
        """Replaces the shares. A router that is about to be replaced may not have every model. If
        it has none of those that now share a name, it keeps that name's old shares."""
        known = {
            name: {side: share for side, share in shares.items() if side in self._models}
            for name, shares in traffic.items()
        }
        self.traffic = {
            name: shares if any(shares.values()) else self.traffic[name]
            for name, shares in known.items()
            if any(shares.values()) or name in self.traffic
        }

    def names(self, tenant: Tenant | None) -> list[str]:
        """What the tenant may send as `model`. With no tenant, every name."""
        names = [name for model in self for name in model.catalog.names()]
        return [name for name in dict.fromkeys([*names, *self.traffic]) if self._has(name, tenant)]

    def sides(self, name: str | None, tenant: Tenant | None) -> list[ServedModel]:
        """The models that may answer to a name, largest share first. Raises the 404."""
        name = self.full_name(name, tenant)
        if (shares := self.traffic.get(name)) is None:
            return [self._owner_for(name, tenant)]
        ranked = sorted(shares, key=shares.__getitem__, reverse=True)
        return [self._models[side] for side in ranked if shares[side]]

    def describe(self, name: str, tenant: Tenant) -> Json:
        """A split name is described by its side of shortest context, which every side can serve."""
        model = min(self.sides(name, tenant), key=lambda each: each.spec.max_context_tokens)
        return model.catalog.describe(self.full_name(name, tenant))

    def route(self, request: ChatRequest | CompletionRequest, caller: Caller) -> ServedModel:
        """The model that is to answer. It sets `request.model` to the name for the reply."""
        request.model = name = self.full_name(request.model, caller.tenant)
        if (shares := self.traffic.get(name)) is None:
            return _chosen(self._owner_for(name, caller.tenant), caller)
        if param := _token_id_parameter(request):
            self._check_one_tokenizer(name, param)
        key = conversation_key(request, caller.tenant.name, caller.session_id)
        sides = [self._models[side] for side in rank_sides(shares, key)]
        # Losing its cache is better for a conversation than failing.
        model = next((each for each in sides if each.takes_requests), sides[0])
        request.model, caller.traffic_name = model.name, name
        return _chosen(model, caller)

    def for_token_ids(self, name: str | None, caller: Caller) -> ServedModel:
        """The model whose tokeniser a name stands for."""
        name = self.full_name(name, caller.tenant)
        if name in self.traffic:
            self._check_one_tokenizer(name, "model")
        sides = self.sides(name, caller.tenant)
        return _chosen(next((each for each in sides if each.is_loaded), sides[0]), caller)

    def full_name(self, name: str | None, tenant: Tenant | None) -> str:
        """The name that a request means, even if it gives none. A name that the tenant may not
        use gets the same 404 as one that does not exist."""
        if name:
            if not self._has(name, tenant):
                raise not_served(name, self.names(tenant))
            return name
        if self._has(self.spec.default_name, tenant):
            return self.spec.default_name
        usable = [each for each in self._models | self.traffic if self._has(each, tenant)]
        if len(usable) == 1:
            return usable[0]
        if not (names := self.names(tenant)):
            raise RequestError("this key may use no model", param="model")
        message = f"the request must give a model, which is one of: {', '.join(names)}"
        raise RequestError(message, param="model")

    async def close(self) -> None:
        for task in self._loading:
            task.cancel()
        await asyncio.gather(*(each.close() for each in self))

    def _has(self, name: str, tenant: Tenant | None) -> bool:
        if (shares := self.traffic.get(name)) is not None:
            return tenant is None or tenant.may_use(name) or all(map(tenant.may_use, shares))
        if (owner := self._owner(name)) is None:
            return False
        return tenant is None or tenant.may_use(owner.name) or tenant.may_use(name)

    def _owner(self, name: str) -> ServedModel | None:
        return self._models.get(name) or next((m for m in self if name in m.catalog.names()), None)

    def _owner_for(self, name: str, tenant: Tenant | None) -> ServedModel:
        # An alias or a split may have been removed since `full_name` found it.
        if (owner := self._owner(name)) is None:
            raise not_served(name, self.names(tenant))
        return owner

    def _check_one_tokenizer(self, name: str, param: str) -> None:
        """Sides with no share count too, so that a change of shares breaks no client."""
        sides = [self._models[side] for side in self.traffic.get(name, ())]
        if len({each.tokenizer_digest for each in sides if each.is_loaded}) > 1:
            message = (
                f"{name!r} is split between models with different tokenisers, so token ids have "
                "no one meaning for it; use text, or name a single model"
            )
            raise RequestError(message, param=param)


def _chosen(model: ServedModel, caller: Caller) -> ServedModel:
    caller.model = model
    if not model.is_loaded:
        # The cause may name the cluster's files, so only the status gives it.
        message = f"the model {model.name!r} could not be loaded; `baton status` says why"
        raise RequestError(message, status=503, code="not_ready", retry_after_s=_LOAD_AGAIN_S)
    return model


def _token_id_parameter(request: ChatRequest | CompletionRequest) -> str | None:
    if isinstance(request, CompletionRequest) and list in map(type, request.prompts()):
        return "prompt"
    return next((key for key in ("stop_token_ids", "logit_bias") if getattr(request, key)), None)


def _try_to_load(model: ServedModel) -> Exception | None:
    try:
        model.load()
    except Exception as error:  # the hub's client passes on those of its HTTP library
        cause = str(error) if isinstance(error, SetupError) else repr(error)
        if cause != model.load_error:
            log.error("this router cannot load the model %s: %s", model.name, cause)
        model.load_error = cause
        return error
    return None


async def _load_later(model: ServedModel) -> None:
    while not model.is_loaded:
        await asyncio.sleep(_LOAD_AGAIN_S)
        await asyncio.to_thread(_try_to_load, model)
    log.info("this router has now loaded the model %s", model.name)
