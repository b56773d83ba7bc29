"""The planner's hit rate beside a live `sim` cluster's, on the start of a trace."""

from pathlib import Path

from benchmarks.figures import argument_parser, save
from benchmarks.sim_cluster import pools, sim_cluster
from cluster.config.file import parse_config
from cluster.tools.bench.sweep import Target, bench
from cluster.tools.plan.planner import plan
from cluster.tools.plan.question import Question
from cluster.tools.traffic.traffic import Load, Traffic
from router.settings import SloSettings

# Caches small enough that much is evicted before it is wanted again.
CONFIG = {
    "max_context_tokens": 131_072,
    "sim": {"step_ms": 10, "prefill_tokens_per_s": 100_000},
    "pools": pools(1, 3, kv_cache_tokens=1 << 20),
}
REQUESTS = 800
LOAD = Load(rate_scale=3)


def main() -> None:
    parser = argument_parser("planner_hit_rate", __doc__)
    parser.add_argument("trace", type=Path)
    arguments = parser.parse_args()
    traffic = Traffic(arguments.trace, REQUESTS)
    planned = plan(Question(parse_config(CONFIG), traffic, LOAD)).runs[0].summary
    with sim_cluster(CONFIG) as cluster:
        target = Target(cluster.url, token_ids=True)
        live = bench(target, traffic, [LOAD], SloSettings()).runs[0].summary
    figures = {
        name: {key: getattr(summary, key) for key in ("completed", "hit_rate", "split_rate")}
        for name, summary in (("live", live), ("planned", planned))
    }
    save({"trace": str(traffic)} | figures, arguments.output)


if __name__ == "__main__":
    main()
