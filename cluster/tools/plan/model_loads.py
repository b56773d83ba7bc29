"""The requests that each model of a configuration with `models` is to get in a plan."""

import math
from collections.abc import Sequence
from dataclasses import replace

from cluster.config.schema import Config
from cluster.tools.traffic.request import Request
from cluster.tools.traffic.workloads import MAX_REQUESTS, Workload
from protocol.errors import SetupError
from router.traffic import rank_sides


def parse_rates(texts: Sequence[str]) -> dict[str, list[float]]:
    """Reads each `--model-rate NAME=RATE,RATE...`, which gives a rate for each phase."""
    rates: dict[str, list[float]] = {}
    for text in texts:
        name, _, listed = text.rpartition("=")
        try:
            values = [float(each) for each in listed.split(",")]
        except ValueError:
            values = [math.nan]
        if not name or not all(0 <= each < math.inf for each in values):
            raise SetupError(
                f"--model-rate is {text!r}, but must be a model's name and its requests/s in "
                "each phase, as in chat=20,2"
            )
        if rates.setdefault(name, values) is not values:
            raise SetupError(f"--model-rate is given twice for {name}")
    if len({len(each) for each in rates.values()}) > 1:
        raise SetupError("each --model-rate must have the same number of rates, one for each phase")
    return rates


def phased_requests(
    workload: Workload, rates: dict[str, list[float]], phase_s: float
) -> list[Request]:
    if not 1 <= phase_s * sum(map(sum, rates.values())) <= MAX_REQUESTS:
        raise SetupError(f"--model-rate and --phase must come to 1 to {MAX_REQUESTS:,} requests")
    requests = []
    for name, phases in rates.items():
        counts = [round(rate * phase_s) for rate in phases]
        if not (total := sum(counts)):
            continue
        # Drawn at the mean rate and then stretched, so that no two phases share a prompt.
        per_s = total / (phase_s * sum(map(bool, counts)))
        drawn = workload.requests(total, per_s)
        for phase, count in enumerate(counts):
            own, drawn = drawn[:count], drawn[count:]
            for request in own:
                share = (request.at_s - own[0].at_s) / (own[-1].at_s - own[0].at_s + 1 / per_s)
                requests.append(replace(request, at_s=(phase + share) * phase_s, model=name))
    return sorted(requests, key=lambda request: request.at_s)


def assign_models(config: Config, requests: Sequence[Request]) -> list[Request]:
    """Replaces each request's name with that of the model that a router would choose."""
    owners = {
        each: name for name, model in config.by_model().items() for each in model.request_names()
    }
    default = next(iter(config.models)) if len(config.models) == 1 else config.main_name

    def choose(request: Request) -> str:
        if shares := config.traffic.get(name := request.model or default):
            # A trace has no turns. Its first text is often a system prompt that all requests
            # share, so the first two texts stand for the conversation.
            return rank_sides(shares, request.parts[:2][-1][0])[0]
        if name in owners:
            return owners[name]
        cause = f"is for {name[:200]!r}" if request.model else "names no `model`"
        names = ", ".join(sorted(config.request_names()))
        raise SetupError(f"a request of this plan {cause}, but the configuration serves {names}")

    return [replace(request, model=choose(request)) for request in requests]
