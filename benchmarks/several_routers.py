"""Simulated: a trace's latencies on 8 unsplit H100s, behind three routers and behind one."""

from pathlib import Path

from benchmarks.figures import argument_parser, save
from benchmarks.trace_placement import LATENCIES, run

_KEPT = ("hit_rate", "refused", *LATENCIES)


def compare(trace: Path, rate_scale: float) -> dict:
    one, three = (run(trace, rate_scale, router={"min_replicas": count}) for count in (1, 3))
    return {
        "1 router": {key: one[key] for key in _KEPT},
        "3 routers": {key: three[key] for key in _KEPT},
        "3 routers over 1": {key: round(three[key] / one[key], 3) for key in LATENCIES},
    }


def main() -> None:
    parser = argument_parser("several_routers", __doc__)
    parser.add_argument("trace", type=Path, help="Mooncake's conversation_trace.jsonl, or another")
    parser.add_argument("--rate-scale", type=int, nargs="+", default=[1, 3])
    arguments = parser.parse_args()
    figures = {f"rate x{each}": compare(arguments.trace, each) for each in arguments.rate_scale}
    save(figures, arguments.output)


if __name__ == "__main__":
    main()
