"""Runs every check that applies to a configuration, and prints what it finds."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from cluster.config.blueprint import Blueprint, draw_blueprint
from cluster.config.model_files import describe_models
from cluster.config.preflight import check_blueprint, check_gpus, check_memory
from cluster.config.schema import Config
from cluster.console import note, say
from cluster.hardware import Gpu, available_host_bytes, local_gpus
from cluster.tools.doctor import host, libraries
from cluster.tools.doctor.bug_report import bug_report
from cluster.tools.doctor.nixl_loop import check_nixl_loops
from cluster.tools.doctor.smoke.run import run_smoke
from protocol.errors import SetupError
from worker.engines.finding import Finding
from worker.engines.registry import all_engines, resolve_engine

_GIB = 1 << 30


def run_doctor(config: Config) -> bool:
    """Prints each finding with its remedy. True if nothing failed."""
    findings: list[Finding] = []
    for finding in examine(config, local_gpus()):
        _show(findings, finding)
    return _sum_up(findings)


def run_doctor_with_smoke(config: Config, report_path: Path, start_timeout_s: float) -> bool:
    """The smoke test runs even after a failure, as pools that are too large may fit it."""
    try:
        # Now, and not after the minutes that the test takes.
        report = report_path.open("x", encoding="utf-8", errors="replace")
    except OSError as error:
        raise SetupError(f"cannot write the report {report_path}: {error.strerror}") from None
    findings: list[Finding] = []
    logs: dict[str, str] = {}
    try:
        for finding in examine(config, local_gpus()):
            _show(findings, finding)
        run_smoke(config, start_timeout_s, partial(_show, findings), logs)
    finally:
        # A test that hangs and is interrupted has the most need of a report.
        with report:
            report.write(bug_report(config, findings, logs))
        note(f"Wrote {report_path}, to attach to a bug report. Keys and tokens are left out.")
    return _sum_up(findings)


def _show(findings: list[Finding], finding: Finding) -> None:
    say(str(finding))
    findings.append(finding)


def _sum_up(findings: Sequence[Finding]) -> bool:
    counts: Counter[str] = Counter(finding.level for finding in findings)
    summary = f"{counts['fail']} failed, {counts['warn']} warned, {counts['ok']} ok"
    for level, word in (("pass", "passed"), ("skip", "skipped")):
        summary += f", {counts[level]} {word}" if counts[level] else ""
    say(summary)
    return not counts["fail"]


def examine(config: Config, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    """A failure hides only the checks that depend on it."""
    pools = [pool for pool in config.all_pools().values() if pool.min_replicas]
    resolved = (resolve_engine(pool.engine or config.engine, bool(gpus)) for pool in pools)
    engines = {engine.name: engine for engine in resolved}
    yield libraries.list_engines()
    yield from libraries.check_versions()
    for engine in engines.values():
        yield from engine.diagnose_installation()
    yield from _describe_gpus(gpus)
    yield host.check_shared_memory(multi_gpu=any(pool.parallel_gpus > 1 for pool in pools))
    yield host.check_open_files()
    if gpus:
        yield host.check_locked_memory()
    try:
        blueprint = draw_blueprint(config, len(gpus))
        check_blueprint(blueprint)
    except SetupError as error:
        yield Finding.of_error("configuration", error)
    else:
        # Now that the model is known, `auto` may have chosen another engine.
        for engine, _ in blueprint.pools_by_engine():
            if engines.setdefault(engine.name, engine) is engine:
                yield from engine.diagnose_installation()
        workers = ", ".join(f"{each.pool_name} on {each.engine.name}" for each in blueprint.pools)
        yield Finding("ok", "configuration", f"{describe_models(config)}: {workers}")
        yield from _check_capacity(blueprint, gpus)
        yield from _check_pools(blueprint, gpus)
    if config.transfer.transport != "grpc":
        uses_nixl = not all(engine.transfers_kv_itself for engine in engines.values())
        yield from check_nixl_loops(config.transfer, gpus, used=uses_nixl)


def _describe_gpus(gpus: Sequence[Gpu]) -> Iterator[Finding]:
    if not gpus:
        names = " and ".join(each.name for each in all_engines() if each.gpu_use != "required")
        yield Finding("ok", "GPUs", f"none found; {names} workers can use the CPU")
    for gpu in gpus:
        memory = f"{gpu.free_bytes / _GIB:.1f} of {gpu.total_bytes / _GIB:.1f} GiB free"
        yield Finding("ok", f"GPU {gpu.index}", f"{gpu.name}, {memory}")


def _check_capacity(blueprint: Blueprint, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    try:
        check_gpus(blueprint, gpus)
        sized_pools = check_memory(blueprint, gpus, available_host_bytes())
    except SetupError as error:
        yield Finding.of_error("capacity", error)
    else:
        detail = f"this machine has room for the {blueprint.worker_count} worker(s)"
        yield Finding("ok", "capacity", detail + (", with weights and KV" if sized_pools else ""))


def _check_pools(blueprint: Blueprint, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    free_gpu_bytes = {gpu.index: gpu.free_bytes for gpu in gpus}
    for engine, pools in blueprint.pools_by_engine():
        for name, spec in pools.items():
            yield from engine.diagnose_pool(f"pools.{name}", spec, free_gpu_bytes)
