"""SmolLM2-135M's perplexity with FP8 emulated on the CPU, over the start of a text file."""

import math
import tempfile
from pathlib import Path

import torch

from benchmarks.figures import argument_parser, save
from protocol.model import load_tokenizer
from protocol.worker_pb2 import Sampling, WorkOrder
from tests.support.fp8_blocks import quantize_checkpoint
from tests.support.smollm import smollm_folder
from tests.support.workers import BLOCK_TOKENS, worker_spec
from worker.engines.builtin.runner import BuiltinRunner
from worker.engines.paged.runner import Chunk, TokenHistory
from worker.settings import Batching

WINDOW_TOKENS, WINDOWS = 512, 8
CASES = {
    "float32": {},
    "fp8 KV": {"pool": {"kv_dtype": "fp8"}},
    "fp8 weights and activations": {"quantization": "fp8"},
    "fp8 weights, activations and KV": {"quantization": "fp8", "pool": {"kv_dtype": "fp8"}},
}


def perplexity(folder: Path, tokens: list[int], **fields: object) -> float:
    spec = worker_spec(folder, "decode", "builtin", batching=Batching(512, 1), **fields)
    runner = BuiltinRunner(spec.engine)
    sampling, logprobs = Sampling(top_logprobs=0, prompt_logprobs=True), []
    for window in torch.tensor(tokens).view(-1, WINDOW_TOKENS).tolist():
        history = TokenHistory(WorkOrder(prompt_tokens=len(window), sampling=sampling), window)
        blocks = list(range(WINDOW_TOKENS // BLOCK_TOKENS))
        drawn = runner.run([Chunk(window, 0, blocks, None, history=history)])
        logprobs += [each.logprob for each in drawn.prompt_logprobs[0]]
    return round(math.exp(-sum(logprobs) / len(logprobs)), 3)


def main() -> None:
    parser = argument_parser("fp8_perplexity", __doc__)
    parser.add_argument("text", type=Path)
    arguments = parser.parse_args()
    folder = smollm_folder(weights=True)
    tokens = load_tokenizer(folder).encode(" ".join(arguments.text.read_text().split())).ids
    tokens = tokens[: min(WINDOWS, len(tokens) // WINDOW_TOKENS) * WINDOW_TOKENS]
    figures = {"text": arguments.text.name, "tokens": len(tokens)}
    for name, fields in CASES.items():
        figures[name] = perplexity(folder, tokens, **fields)
    with tempfile.TemporaryDirectory() as scratch:
        quantize_checkpoint(folder, in_blocks := Path(scratch) / "model")
        figures["fp8 checkpoint in blocks, requantised"] = perplexity(in_blocks, tokens)
    save(figures, arguments.output)


if __name__ == "__main__":
    main()
