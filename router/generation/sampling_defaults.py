"""The sampling parameters that a model recommends in its generation_config.json."""

import logging
from typing import Any

import msgspec

from protocol.errors import SetupError
from protocol.model import read_model_json
from protocol.worker_pb2 import FEATURE_MIN_P, FEATURE_PENALTIES
from router.generation.catalog import Catalog
from router.generation.options import Options, PositiveTokenCount
from router.settings import RouterSpec

log = logging.getLogger(__name__)

# The parameters that vLLM takes from the file, each with the value that changes nothing.
_NEUTRAL: dict[str, Any] = {
    "temperature": 1,
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "skip_special_tokens": True,
}
_FEATURES = {"min_p": FEATURE_MIN_P} | {
    name: FEATURE_PENALTIES for name in _NEUTRAL if name.endswith("_penalty")
}


def decline_model_defaults(request: Options) -> None:
    """For a protocol whose own server takes no defaults from the model."""
    for name, neutral in _NEUTRAL.items():
        if getattr(request, name) is None:
            setattr(request, name, neutral)


class Recommended(Options, kw_only=True):
    max_new_tokens: PositiveTokenCount | None = None

    @classmethod
    def read(cls, spec: RouterSpec) -> "Recommended":
        """Raises SetupError for a value that a request could not have either."""
        if spec.api.sampling_defaults == "openai":
            return cls()
        path = spec.model.folder() / "generation_config.json"
        stated = read_model_json(path, required=False)
        names = [*_NEUTRAL, "max_new_tokens"]
        try:
            return msgspec.convert({name: stated.get(name) for name in names}, cls)
        except msgspec.ValidationError as error:
            raise SetupError(
                f"{path} has a sampling default that cannot be used ({error}); "
                "correct it, or set api.sampling_defaults: openai"
            ) from None


class SamplingDefaults:
    """Any thread may use it."""

    def __init__(self, recommended: Recommended, catalog: Catalog) -> None:
        # For a chat request that sets no limit. As in vLLM, a request may ask for more.
        self.max_tokens = recommended.max_new_tokens
        self._values = {
            name: value
            for name, neutral in _NEUTRAL.items()
            if (value := getattr(recommended, name)) not in (None, neutral)
        }
        self._catalog = catalog
        self._reported: set[str] = set()

    def fill_in(self, request: Options) -> None:
        """Sets each parameter that the request leaves out."""
        for name, value in self._values.items():
            if getattr(request, name) is None and self._is_supported(name):
                setattr(request, name, value)

    def _is_supported(self, name: str) -> bool:
        """A request must not be refused for a parameter that its client never sent."""
        if name not in _FEATURES or self._catalog.all_workers_have(_FEATURES[name]):
            return True
        if name not in self._reported:
            self._reported.add(name)
            log.warning(
                "the model's generation_config.json sets %s, which is not applied "
                "because some workers' engine does not support it",
                name,
            )
        return False
