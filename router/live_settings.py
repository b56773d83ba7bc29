"""The settings that a router takes while it runs. The `settings` notice holds them as JSON."""

import dataclasses

import msgspec

from router.settings import RouterSpec, RoutingSpec, SloSettings
from router.tenants.settings import TenantSettings


class LiveModel(msgspec.Struct, frozen=True):
    slo: SloSettings
    aliases: tuple[str, ...]
    # The names of its adapters.
    adapters: tuple[str, ...]


class LiveSettings(msgspec.Struct, frozen=True):
    tenants: tuple[TenantSettings, ...]
    traffic: dict[str, dict[str, float]]
    # By `model_key`.
    models: dict[str, LiveModel]

    @classmethod
    def decode(cls, text: bytes) -> "LiveSettings":
        return msgspec.json.decode(text, type=cls)

    def over(self, spec: RoutingSpec) -> RoutingSpec:
        """`spec` with these settings in place of its own."""
        models = tuple(map(self._over_model, spec.models))
        return dataclasses.replace(spec, models=models, traffic=self.traffic)

    def _over_model(self, spec: RouterSpec) -> RouterSpec:
        spec = dataclasses.replace(spec, tenants=self.tenants)
        # A router that is about to be replaced may still have a model that was removed.
        if (own := self.models.get(spec.model_key)) is None:
            return spec
        api = msgspec.structs.replace(spec.api, model_aliases=own.aliases)
        return dataclasses.replace(spec, slo=own.slo, api=api, adapters=own.adapters)
