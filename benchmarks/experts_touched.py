"""How many of a layer's experts a decode step touches, beside what the step costs assume.

It runs on the CPU. A step of n streams is made of one token from each of n different texts.
"""

import random
import statistics
import tempfile
from pathlib import Path
from unittest.mock import patch

from torch import Tensor

from benchmarks import qwen3_moe
from benchmarks.figures import argument_parser, save
from benchmarks.llama_8b import write_config
from cluster.config.model_files import resolve_model
from cluster.tools.verify.builtin_prompts import builtin_prompts
from protocol.model import load_tokenizer
from protocol.step_costs import touched_share
from protocol.worker_pb2 import Sampling
from tests.support.workers import BLOCK_TOKENS, random_prompt, worker_spec
from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.experts import LoopedExperts, Routing
from worker.engines.builtin.runner import BuiltinRunner
from worker.engines.paged.runner import Chunk
from worker.settings import Batching

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Qwen3-30B-A3B's routers, in a model that is small enough for a CPU.
RANDOM_CONFIG = qwen3_moe.CONFIG | {
    "num_hidden_layers": 4,
    "moe_intermediate_size": 16,
    "vocab_size": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
STREAMS = (2, 4, 8, 16)
TEXTS, TEXT_TOKENS = 24, 32
_STEPS = 200


def choices_by_layer(runner: BuiltinRunner, texts: list[list[int]]) -> list[Tensor]:
    """For each layer but the last, which computes few rows: each token's experts."""
    multiply, choices = LoopedExperts.__call__, []

    def record(experts: LoopedExperts, rows: Tensor, routing: Routing) -> Tensor:
        choices.append(routing.experts)
        return multiply(experts, rows, routing)

    blocks = -(-TEXT_TOKENS // BLOCK_TOKENS)
    chunks = [
        Chunk(text, 0, list(range(n * blocks, (n + 1) * blocks)), Sampling())
        for n, text in enumerate(texts)
    ]
    with patch.object(LoopedExperts, "__call__", record):
        runner.logits(chunks)
    return choices[:-1]


def measure(folder: Path, texts: list[list[int]], **fields: object) -> dict:
    limits = {"batching": Batching(TEXTS * TEXT_TOKENS, TEXTS), "max_context_tokens": 1024}
    spec = worker_spec(folder, "decode", "builtin", **limits, **fields)
    model, layers = Architecture.read(folder), choices_by_layer(BuiltinRunner(spec.engine), texts)
    rng, rows = random.Random(0), iter(range(len(layers[0])))
    # A text's first token has no context, and no decode step has such a token.
    rows_by_text = [[next(rows) for _ in text][1:] for text in texts]

    def touched(streams: int) -> float:
        step = [rng.choice(each) for each in rng.sample(rows_by_text, streams)]
        return statistics.fmean(len(layer[step].unique()) for layer in layers)

    return {
        f"{streams} streams": {
            "touched": round(statistics.fmean(touched(streams) for _ in range(_STEPS)), 1),
            "assumed": round(
                model.experts.count * touched_share(model.expert_fraction, streams), 1
            ),
        }
        for streams in STREAMS
    }


def main() -> None:
    arguments = argument_parser("experts_touched", __doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        texts = [random_prompt(TEXT_TOKENS, seed) for seed in range(TEXTS)]
        drawn = measure(write_config(Path(scratch), RANDOM_CONFIG), texts, weights="random")
    folder = resolve_model(GRANITE, None).folder(weights=True)
    encoded = load_tokenizer(folder).encode_batch([each.text for each in builtin_prompts()[:TEXTS]])
    real = measure(folder, [each.ids[-TEXT_TOKENS:] for each in encoded if len(each.ids) > 1])
    save({"Qwen3-30B-A3B's routers, random": drawn, GRANITE: real}, arguments.output)


if __name__ == "__main__":
    main()
