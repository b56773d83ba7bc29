"""What a token and a request cost Baton's router, beside NVIDIA Dynamo's front end.

Both run at once and take turns in short rounds, so that a busy machine slows them alike. A ratio is
the median of the rounds' ratios. It runs in namespaces of its own, so it needs `unshare` and `ip`.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import uvloop

from benchmarks import bare_cluster, front_ends
from benchmarks.chat_load import Messages, Prompts, ask_all, chat_request
from benchmarks.figures import argument_parser, processor_name, save
from benchmarks.front_ends import MODEL, FrontEnd, cpu_s
from cluster.hardware import usable_cores
from tests.support.isolation import ISOLATE
from tests.support.smollm import smollm_folder

STEP_MS = 7
LONG_PROMPTS_TOKENS = (10_000, 25_000, 50_000, 100_000)
_INSIDE = "BATON_BENCHMARK_ISOLATED"

Figures = dict[str, Any]


@dataclass
class Round:
    conversations: list[Messages]
    reply_tokens: int = 1
    at_once: int = 1
    gap_s: float = 0
    # Sent first, and not measured.
    earlier: list[Messages] = field(default_factory=list)


def run_round(front_end: FrontEnd, load: Round, port: int | None = None) -> dict[str, float]:
    port = port or front_end.port
    uvloop.run(ask_all(port, [chat_request(MODEL, each, 1) for each in load.earlier], 1, 0))
    requests = [chat_request(MODEL, each, load.reply_tokens) for each in load.conversations]
    cached_tokens = front_end.tokens_from_cache() if front_end.is_dynamo else 0
    own_s, balancer_s = cpu_s(front_end.pid), cpu_s(*front_end.balancer_pids)
    answers = uvloop.run(ask_all(port, requests, load.at_once, load.gap_s))
    own_s, balancer_s = cpu_s(front_end.pid) - own_s, cpu_s(*front_end.balancer_pids) - balancer_s
    figures = {"first_token_ms": 1e3 * median(each.first_event_s for each in answers)}
    events = sum(each.text_events() for each in answers)
    if load.reply_tokens == 1:
        count = len(requests)
    else:
        # By the event, so that putting two tokens in one gains nothing.
        count = events
        streaming_s = median(each.last_event_s - each.first_event_s for each in answers)
        figures["step_ms"] = 1e3 * streaming_s / (load.reply_tokens - 1)
        figures["tokens_per_event"] = len(requests) * load.reply_tokens / events
    figures["cpu_us"] = 1e6 * own_s / count
    if front_end.is_dynamo:
        cached_tokens = front_end.tokens_from_cache() - cached_tokens
        figures["tokens_from_its_cache"] = cached_tokens / len(requests)
    else:
        figures["cpu_with_haproxy_us"] = 1e6 * (own_s + balancer_s) / count
    return figures


def compare(
    baton: FrontEnd, dynamo: FrontEnd, rounds: int, new_round: Callable[[], Round]
) -> Figures:
    seen: dict[str, list[dict[str, float]]] = defaultdict(list)
    for number in range(1 + rounds):
        load, turns = new_round(), [("baton", baton), ("dynamo", dynamo)]
        for name, front_end in turns[:: (-1) ** number]:
            seen[name].append(run_round(front_end, load))
        if load.gap_s:
            direct = run_round(baton, new_round(), baton.own_port)
            seen["baton"][-1]["first_token_without_haproxy_ms"] = direct["first_token_ms"]
    # The first round only warms up.
    ours, theirs = seen["baton"][1:], seen["dynamo"][1:]
    figures: Figures = {
        name: {key: round(median(each[key] for each in side), 3) for key in side[0]}
        for name, side in (("baton", ours), ("dynamo", theirs))
    }
    ratios = {"cpu": ("cpu_us",) * 2, "cpu_with_haproxy": ("cpu_with_haproxy_us", "cpu_us")}
    if load.gap_s:
        ratios["first_token"] = ("first_token_ms",) * 2
        ratios["first_token_without_haproxy"] = "first_token_without_haproxy_ms", "first_token_ms"
    for name, (our_key, their_key) in ratios.items():
        each = [a[our_key] / b[their_key] for a, b in zip(ours, theirs, strict=True)]
        figures[f"{name}_ratio"] = round(median(each), 3)
        figures[f"{name}_ratio_range"] = [round(min(each), 2), round(max(each), 2)]
    return figures | {"load_average": round(os.getloadavg()[0], 1)}


def short_prompts(prompts: Prompts, count: int) -> list[Messages]:
    return prompts.ending_in_news([prompts.message("system", 4)], 32, count)


def next_turns(prompts: Prompts, count: int) -> Round:
    """Each conversation has been sent before, less its last two messages."""
    roles = ["system", *["user", "assistant"] * 4, "user"]
    earlier = [[prompts.message(role, 385) for role in roles] for _ in range(count)]
    answered = [[*each, prompts.message("assistant", 40)] for each in earlier]
    return Round([prompts.ending_in_news(each, 4000, 1)[0] for each in answered], earlier=earlier)


def measure_requests(baton: FrontEnd, dynamo: FrontEnd, prompts: Prompts, rounds: int) -> Figures:
    system = [prompts.message("system", 3945)]
    loads = {
        "request": lambda: Round(short_prompts(prompts, 150)),
        "request_16_at_once": lambda: Round(short_prompts(prompts, 480), at_once=16),
        "idle": lambda: Round(short_prompts(prompts, 25), gap_s=0.025),
        "known_system_prompt": lambda: Round(prompts.ending_in_news(system, 4000, 50)),
        "known_turns": lambda: next_turns(prompts, 25),
        "unknown_4000_tokens": lambda: Round(prompts.ending_in_news([], 4000, 15)),
    }
    figures = {name: compare(baton, dynamo, rounds, load) for name, load in loads.items()}
    figures["long_prompts"] = {
        tokens: compare(baton, dynamo, 3, lambda n=tokens: Round(prompts.ending_in_news([], n, 2)))
        for tokens in LONG_PROMPTS_TOKENS
    }
    return figures


def peak_memory_mib(model: Path, prompts: Prompts, prompt_tokens: int) -> float:
    """What one such prompt adds to a router. A new one, as an old one has freed memory to reuse."""
    worker = bare_cluster.Child(bare_cluster.serve_workers, model, 1, 1 << 18)
    router = bare_cluster.Child(bare_cluster.serve_router, model, worker.hear())
    try:
        port, status = router.hear(), Path(f"/proc/{router.pid}/status")

        def ask(tokens: int) -> None:
            request = chat_request(bare_cluster.MODEL, prompts.ending_in_news([], tokens, 1)[0], 1)
            uvloop.run(ask_all(port, [request], 1, 0))[0].text_events()

        ask(1000)
        before_bytes = psutil.Process(router.pid).memory_info().rss
        # Has the kernel forget the peak so far.
        status.with_name("clear_refs").write_text("5")
        ask(prompt_tokens)
        peak_kib = int(status.read_text().partition("VmHWM:")[2].split()[0])
        return round((peak_kib * 1024 - before_bytes) / 2**20, 1)
    finally:
        router.kill()
        worker.kill()


def measure(model: Path, dynamo_python: Path, rounds: int) -> Figures:
    prompts = Prompts(model)
    memory_mib = {each: peak_memory_mib(model, prompts, each) for each in LONG_PROMPTS_TOKENS}
    figures: Figures = {
        "processor": processor_name(),
        "cores": usable_cores(),
        "dynamo": front_ends.dynamo_version(dynamo_python),
        "rounds": rounds,
    }
    for step_ms in (STEP_MS, 0):
        with (
            front_ends.baton(model, step_ms) as baton,
            front_ends.dynamo(dynamo_python, model, step_ms) as dynamo,
        ):
            if step_ms:
                figures["token"] = compare(
                    baton, dynamo, rounds, lambda: Round(short_prompts(prompts, 64), 256, 64)
                )
            else:
                figures |= measure_requests(baton, dynamo, prompts, rounds)
    for tokens, each in figures["long_prompts"].items():
        figures["long_prompts"][tokens] = {
            "baton_cpu_ms": round(each["baton"]["cpu_us"] / 1e3, 1),
            "dynamo_cpu_ms": round(each["dynamo"]["cpu_us"] / 1e3, 1),
            "baton_peak_memory_mib": memory_mib[tokens],
        }
    return figures


def main() -> None:
    parser = argument_parser("router_cpu", __doc__)
    parser.add_argument("dynamo_python", type=Path, help="of an environment that has ai-dynamo")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    # Downloaded while there is still a network.
    tokenizer_folder = smollm_folder()
    if _INSIDE not in os.environ:
        command = [*ISOLATE, sys.executable, "-m", "benchmarks.router_cpu", *sys.argv[1:]]
        sys.exit(subprocess.call(command, env=os.environ | {_INSIDE: "1", "HF_HUB_OFFLINE": "1"}))
    with tempfile.TemporaryDirectory() as name:
        model = Path(name) / "model"
        shutil.copytree(tokenizer_folder, model, ignore=shutil.ignore_patterns("*.safetensors"))
        config = json.loads((model / "config.json").read_text())
        (model / "config.json").write_text(
            json.dumps(config | {"max_position_embeddings": 1 << 17})
        )
        figures = measure(model, arguments.dynamo_python.absolute(), arguments.rounds)
    save(figures, arguments.output)


if __name__ == "__main__":
    main()
