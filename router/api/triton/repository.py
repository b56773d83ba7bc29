"""The models as Triton's clients see them: their tensors, metadata and configuration."""

from typing import NamedTuple

from protocol.errors import RequestError
from router.api.admin.status import StatusRoutes
from router.api.openapi import baton_version
from router.generation.options import Json
from router.model_directory import ModelDirectory
from router.tenants.tenant import Tenant

VERSION = "1"
_PLATFORM = "baton"


class TensorSpec(NamedTuple):
    datatype: str
    # The size of its one dimension, where -1 is any size.
    size: int = 1


_TEXT, _FLAG, _COUNT, _NUMBER = map(TensorSpec, ("BYTES", "BOOL", "INT32", "FP32"))
_TEXTS, _WIDE = TensorSpec("BYTES", -1), TensorSpec("UINT64")
# Those of the TensorRT-LLM backend's ensemble, and the vLLM backend's `sampling_parameters`.
INPUTS = {
    "text_input": _TEXT,
    "max_tokens": _COUNT,
    "stream": _FLAG,
    "exclude_input_in_output": _FLAG,
    "temperature": _NUMBER,
    "top_k": _COUNT,
    "top_p": _NUMBER,
    "seed": _WIDE,
    "random_seed": _WIDE,
    "min_tokens": _COUNT,
    "min_length": _COUNT,
    "repetition_penalty": _NUMBER,
    "presence_penalty": _NUMBER,
    "frequency_penalty": _NUMBER,
    "stop_words": _TEXTS,
    "end_id": _COUNT,
    "guided_decoding_guide_type": _TEXT,
    "guided_decoding_guide": _TEXT,
    "return_num_input_tokens": _FLAG,
    "return_num_output_tokens": _FLAG,
    "sampling_parameters": _TEXT,
    # Clients send these as a matter of course. A value that would change the reply is refused.
    "pad_id": _COUNT,
    "beam_width": _COUNT,
    "length_penalty": _NUMBER,
    "num_return_sequences": _COUNT,
    "bad_words": _TEXTS,
    "return_log_probs": _FLAG,
    "return_context_logits": _FLAG,
    "return_generation_logits": _FLAG,
}
OUTPUTS = {"text_output": _TEXTS, "num_input_tokens": _COUNT, "num_output_tokens": _COUNT}


class Repository:
    """Gives the JSON of the HTTP routes. The gRPC messages have the same fields."""

    def __init__(self, models: ModelDirectory, status: StatusRoutes) -> None:
        self._models = models
        self._status = status
        self.server_metadata = {
            "name": "baton",
            "version": baton_version(),
            "extensions": ["generate", "binary_tensor_data", "model_configuration", "parameters"],
        }

    def check(self, name: str, version: str, tenant: Tenant | None) -> None:
        """Raises RequestError unless that model is served. An empty version is the latest."""
        self._models.full_name(name, tenant)
        if version not in ("", VERSION):
            raise RequestError(f"the model's only version is {VERSION}", status=404)

    def metadata(self, name: str, version: str, tenant: Tenant) -> Json:
        def describe(specs: dict[str, TensorSpec]) -> list[Json]:
            return [
                {"name": n, "datatype": s.datatype, "shape": [s.size]} for n, s in specs.items()
            ]

        self.check(name, version, tenant)
        return {
            "name": name,
            "versions": [VERSION],
            "platform": _PLATFORM,
            "inputs": describe(INPUTS),
            "outputs": describe(OUTPUTS),
        }

    def config(self, name: str, version: str, tenant: Tenant) -> Json:
        def describe(name: str, spec: TensorSpec) -> Json:
            datatype = "STRING" if spec.datatype == "BYTES" else spec.datatype
            return {"name": name, "data_type": f"TYPE_{datatype}", "dims": [spec.size]}

        self.check(name, version, tenant)
        return {
            "name": name,
            "platform": _PLATFORM,
            "backend": _PLATFORM,
            # A request has one prompt. The workers batch the requests.
            "max_batch_size": 0,
            "input": [describe(n, s) | {"optional": n != "text_input"} for n, s in INPUTS.items()],
            "output": [describe(*each) for each in OUTPUTS.items()],
            "model_transaction_policy": {"decoupled": True},
        }

    def index(self, tenant: Tenant, *, only_ready: bool) -> list[Json]:
        entries = []
        for name in self._models.names(tenant):
            if (reason := self.why_unready(name)) is None:
                entries.append({"name": name, "version": VERSION, "state": "READY"})
            elif not only_ready:
                state = {"state": "UNAVAILABLE", "reason": reason}
                entries.append({"name": name, "version": VERSION} | state)
        return entries

    def why_unready(self, name: str | None = None) -> str | None:
        """With no name, this is about the server as a whole."""
        try:
            self._status.check_ready(None if name is None else self._models.sides(name, None))
        except RequestError as error:
            return str(error)
        return None
