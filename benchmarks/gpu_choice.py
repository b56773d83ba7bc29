"""The cost of Llama-3.3-70B in FP8 on 8 GPUs: H100s, H200s, or H100 prefill and H200 decode.

Step times are estimated. For each choice of GPUs it takes the aggregated and the disaggregated
layout that `baton plan --gpu` ranks first, and keeps the one whose goodput costs less.
"""

import tempfile
from pathlib import Path

from msgspec.structs import replace

from benchmarks.figures import argument_parser, save
from benchmarks.llama_70b import configuration
from cluster.config.schema import Config
from cluster.tools.plan.advice import Prices, describe
from cluster.tools.plan.data_sheets import DATA_SHEETS
from cluster.tools.plan.goodput import find_goodput
from cluster.tools.plan.gpu_search import screen
from cluster.tools.plan.layout import UnloadedTimes
from cluster.tools.plan.planner import SEARCH_SLO
from cluster.tools.plan.question import Question
from cluster.tools.plan.screening import rough_goodput_rps
from cluster.tools.plan.worker_choices import WorkerChoices
from cluster.tools.traffic.summary import GOODPUT_ATTAINMENT
from cluster.tools.traffic.traffic import Traffic
from cluster.tools.traffic.workloads import NAMED_WORKLOADS, Workload

GPUS = 8
GPU_TYPES = [DATA_SHEETS["H100"], DATA_SHEETS["H200"]]
PRICES = Prices.of_gpus(GPU_TYPES, [])
# By the GPUs of the prefill and of the decode workers.
CHOICES = {
    (None, "H100"): "H100",
    ("H100", "H100"): "H100",
    (None, "H200"): "H200",
    ("H200", "H200"): "H200",
    ("H100", "H200"): "mixed",
}
# A layout is simulated if the planner's arithmetic gives it this much of its rival's goodput.
_CONTENDER = 0.85


def compare(config: Config, workload: Workload) -> dict:
    question = Question(config, Traffic(workload), None, prices=PRICES, gpu_types=GPU_TYPES)
    longest_tokens = max(each.prompt_tokens + each.output_tokens for each in workload.sample())
    reference, candidates = screen(WorkerChoices(config, longest_tokens), question, GPUS)
    unloaded = UnloadedTimes([spec.engine for layout in reference for spec in layout.pools()])
    layouts = {}
    for family, count in candidates:
        layout = family.layout(count)
        kind = family.prefill and family.prefill.accelerator, family.decode.accelerator
        # The first of each kind is its best.
        layouts.setdefault(kind, (layout, rough_goodput_rps(layout, workload, unloaded)))
    rows = []
    for kind, name in CHOICES.items():
        layout, rough_rps = layouts[kind]
        if rough_rps < _CONTENDER * max(layouts[k][1] for k in CHOICES if CHOICES[k] == name):
            continue
        run = find_goodput(layout, workload, unloaded, near_rps=rough_rps)
        describe(run, layout, PRICES, name_link=False)
        if run.summary.slo_attainment >= GOODPUT_ATTAINMENT:
            rows.append(
                {
                    "gpus": name,
                    "layout": run.label,
                    "screened_rps": round(rough_rps, 2),
                    "offered_rps": run.summary.offered_rps,
                    "usd_per_million_tokens": run.details["usd_per_million_tokens"],
                }
            )
    usd = {
        name: min(row["usd_per_million_tokens"] for row in rows if row["gpus"] == name)
        for name in dict.fromkeys(row["gpus"] for row in rows)
    }
    objective_s = config.slo.first_token_s(unloaded.first_token_s(workload.prompt_tokens))
    return {"ttft_objective_s": round(objective_s, 2), "usd_per_million": usd, "layouts": rows}


def main() -> None:
    arguments = argument_parser("gpu_choice", __doc__).parse_args()
    figures = {"usd_per_gpu_hour": {gpu.name: gpu.usd_per_hour for gpu in GPU_TYPES}}
    with tempfile.TemporaryDirectory() as folder:
        config = replace(configuration(Path(folder)), slo=SEARCH_SLO)
        for name, workload in NAMED_WORKLOADS.items():
            figures[name] = compare(config, workload)
    save(figures, arguments.output)


if __name__ == "__main__":
    main()
