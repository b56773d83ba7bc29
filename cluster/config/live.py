"""The parts of the configuration that running replicas take, as notices for the registry."""

from collections.abc import Mapping

import msgspec

from cluster.config.schema import Config
from protocol.registry import Notice
from router.live_settings import LiveModel, LiveSettings


def live_notices(config: Config, pool_versions: Mapping[str, str]) -> dict[Notice, bytes]:
    """`pool_versions` has the deployment version of each pool whose workers can take adapters.

    Adapters come first, since only a worker can tell that their weights are broken.
    """
    pools = config.deployed_pools()
    adapters = {version: pools[name].adapters for name, version in pool_versions.items()}
    models = {
        config.model_key(name): LiveModel(
            model.slo,
            model.api.model_aliases,
            tuple(
                sorted({name for pool in model.deployed_pools().values() for name in pool.adapters})
            ),
        )
        for name, model in config.by_model().items()
    }
    settings = LiveSettings(tuple(config.tenants), config.traffic, models)
    return {
        "adapters": msgspec.json.encode(adapters, order="deterministic"),
        "settings": msgspec.json.encode(settings, order="deterministic"),
    }
