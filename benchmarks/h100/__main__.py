"""The figures of one GPU, for the Llama-3.1-8B and Qwen3-30B-A3B shapes with random weights.

Each group runs in a process of its own, and replaces its own keys in the results file.
"""

import json
import multiprocessing
import pkgutil
from concurrent.futures import ProcessPoolExecutor

from benchmarks.figures import argument_parser, save
from cluster.hardware import local_gpus

GROUPS = (
    "steps",
    "fp8_steps",
    "moe_steps",
    "estimates",
    "vllm",
    "vllm_engine",
    "hand_off",
    "split_cluster",
    "replacement",
    "interference",
    "speculation",
    "host_tier",
)


def main() -> None:
    parser = argument_parser("h100", __doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    arguments = parser.parse_args()
    output = arguments.output
    figures = json.loads(output.read_text()) if output.exists() else {}
    if figures.get("gpu") != (gpu := local_gpus()[0].name):
        figures = {"gpu": gpu}
    for group in arguments.only:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            figures |= pool.submit(
                pkgutil.resolve_name(f"benchmarks.h100.{group}:measure")
            ).result()
        save(figures, output)


if __name__ == "__main__":
    main()
