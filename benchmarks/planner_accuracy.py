"""The planner's predictions beside a live worker on this machine's GPU.

The profile is measured first, from single prompts and steady batches. The runs are other traffic,
over HTTP: the Llama-3.1-8B shape with random weights, on one unsplit worker.
"""

import subprocess
import tempfile
from pathlib import Path

import yaml

from benchmarks.figures import argument_parser, save
from benchmarks.llama_8b import write_model
from cluster.config.file import parse_config
from cluster.config.profiles import read_profile
from cluster.tools.bench.sweep import Target, bench
from cluster.tools.plan.planner import plan
from cluster.tools.plan.question import Question
from cluster.tools.traffic.summary import Summary
from cluster.tools.traffic.traffic import Load, Traffic
from cluster.tools.traffic.workloads import Workload
from router.settings import SloSettings
from tests.support.cluster import BATON, run_cluster

RUNS = [
    (Workload(3000, 200), Load(rate_rps=5), 80),
    (Workload(1000, 300), Load(concurrency=96), 288),
    (Workload(20_000, 100, shared_tokens=8000), Load(concurrency=3), 24),
    (Workload(600, 150), Load(concurrency=48), 240),
    (Workload(2000, 100), Load(rate_rps=10), 100),
]


def key_figures(summary: Summary) -> dict[str, float]:
    return {
        "output_tokens_per_s": summary.output_tokens_per_s,
        "ttft_p50_ms": summary.ttft_ms.p50,
        "tpot_p50_ms": summary.tpot_ms.p50,
    }


def main() -> None:
    parser = argument_parser("planner_accuracy", __doc__)
    parser.add_argument("--profile", type=Path, required=True, help="where the profile goes")
    parser.add_argument("--profile-only", action="store_true")
    arguments = parser.parse_args()
    profile_file = arguments.profile.resolve()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = {
            "model": str(write_model(folder / "model")),
            "served_name": "Llama-3.1-8B",
            "engine": "builtin",
            "weights": "random",
            "pools": {"decode": {}},
        }
        (folder / "profile.yaml").write_text(yaml.safe_dump(config))
        command = [*BATON, "profile", "-c", folder / "profile.yaml", "-o", profile_file]
        subprocess.run(command, check=True)
        if arguments.profile_only:
            return
        with run_cluster(folder, config) as cluster:
            target = Target(cluster.url, token_ids=True)
            live = [
                bench(target, Traffic(workload, count), [load], SloSettings()).runs[0].summary
                for workload, load, count in RUNS
            ]
    planned = parse_config(config | {"sim": {"profile": str(profile_file)}})
    figures = {"gpu": read_profile(str(profile_file)).gpu}
    for (workload, load, count), summary in zip(RUNS, live, strict=True):
        if summary.completed != count:
            raise RuntimeError(f"not every request was completed: {summary}")
        predicted = key_figures(
            plan(Question(planned, Traffic(workload, count), load)).runs[0].summary
        )
        figures[f"{workload}; {load}"] = {
            key: {
                "live": value,
                "planned": predicted[key],
                "error": round(predicted[key] / value - 1, 3),
            }
            for key, value in key_figures(summary).items()
        }
    save(figures, arguments.output)


if __name__ == "__main__":
    main()
