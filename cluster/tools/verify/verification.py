"""One run of `baton verify`, from its flags to its findings."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cluster.console import note
from cluster.tools.verify.connection import Connection
from cluster.tools.verify.endpoint import Endpoint
from cluster.tools.verify.endpoint_reference import EndpointReference
from cluster.tools.verify.findings import Findings
from cluster.tools.verify.prompt import Prompt
from cluster.tools.verify.reference import Reference
from cluster.tools.verify.replay import Replay, ReplaySettings
from cluster.tools.verify.thresholds import NEED_LOGPROBS, TOLERANCES, flag_of
from protocol.errors import SetupError

KEY_VARIABLE = "OPENAI_API_KEY"
# Its own, so that a key is never sent to a server that it was not meant for.
REFERENCE_KEY_VARIABLE = "BATON_REFERENCE_API_KEY"
_HOST_AND_PORT = re.compile(r"[^/]+:\d+(/.*)?")


@dataclass(frozen=True)
class ReferenceSettings:
    """All but `source` are named as their flags are, less `--reference-`."""

    # A URL, a hub id or a folder.
    source: str
    model: str | None = None
    revision: str | None = None
    adapter: str | None = None
    dtype: str | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        if not self.source.strip():
            raise SetupError("--reference needs a URL, a hub id or a folder")
        for name in ("revision", "adapter", "dtype", "device") if self.is_url else ("model",):
            if getattr(self, name):
                kind = "a model" if self.is_url else "a URL"
                raise SetupError(f"--reference-{name} applies only when --reference is {kind}")

    @property
    def is_url(self) -> bool:
        is_address = _HOST_AND_PORT.fullmatch(self.source) and not Path(self.source).exists()
        return "://" in self.source or bool(is_address)


@dataclass(frozen=True)
class Verification:
    url: str
    # None: the first that the endpoint lists.
    model: str | None
    reference: ReferenceSettings
    replay: ReplaySettings
    tolerance: str = "exact"
    # The thresholds that were set one by one.
    overrides: Mapping[str, Any] = field(default_factory=dict)
    min_hand_offs: int = 0

    async def run(self, prompts: Sequence[Prompt]) -> Findings:
        """Raises SetupError if it can neither pass nor fail the endpoint."""
        thresholds = replace(TOLERANCES[self.tolerance], **self.overrides)
        async with AsyncExitStack() as stack:
            connection = await stack.enter_async_context(Connection(self.url, KEY_VARIABLE))
            endpoint = await Endpoint.find(connection, self.model, "--model")
            reference = await self._open_reference(endpoint, stack)
            replay = Replay(endpoint, reference, self.replay, thresholds)
            for name in NEED_LOGPROBS:
                if name in self.overrides and not replay.is_scored:
                    raise SetupError(f"{flag_of(name)} needs log probabilities from both sides")
            findings = await replay.run(prompts)
        if findings.passed:
            self._check_coverage(findings)
        return findings

    async def _open_reference(self, endpoint: Endpoint, stack: AsyncExitStack) -> Reference:
        settings = self.reference
        if not settings.is_url:
            return _load_reference(settings)
        connection = Connection(settings.source, REFERENCE_KEY_VARIABLE)
        if connection.url == endpoint.url and not os.environ.get(REFERENCE_KEY_VARIABLE):
            connection = Connection(settings.source, KEY_VARIABLE)
        await stack.enter_async_context(connection)
        server = await Endpoint.find(connection, settings.model, "--reference-model", self.model)
        return EndpointReference(server, endpoint)

    def _check_coverage(self, findings: Findings) -> None:
        if findings.reply_tokens is None:
            raise SetupError("no token of any reply could be compared")
        if self.min_hand_offs and findings.paths is None:
            raise SetupError(f"--min-hand-offs needs a Baton router, and {findings.url} is not one")
        if findings.paths is not None and findings.paths.hand_offs < self.min_hand_offs:
            raise SetupError(
                f"only {findings.paths.hand_offs} of {findings.prompts} replies were handed off "
                f"(--min-hand-offs {self.min_hand_offs}); serve with --split always"
            )


def _load_reference(settings: ReferenceSettings) -> Reference:
    note(f"Loading {settings.source!r} with transformers")
    # Importing torch takes seconds, which a comparison of two servers need not pay.
    from cluster.tools.verify.transformers_loading import load_checkpoint
    from cluster.tools.verify.transformers_reference import TransformersReference

    dtype, device = settings.dtype or "float32", settings.device or "cpu"
    checkpoint = load_checkpoint(
        settings.source, settings.revision, settings.adapter, dtype, device
    )
    adapted = f" with {settings.adapter}" if settings.adapter else ""
    return TransformersReference(f"{settings.source}{adapted} in transformers, {dtype}", checkpoint)
