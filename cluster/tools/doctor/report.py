"""Runs every check that applies to a configuration, and prints what it finds."""

from collections.abc import Iterator, Sequence

from cluster.config.blueprint import Blueprint, draw_blueprint
from cluster.config.preflight import check_blueprint, check_gpus, check_memory
from cluster.config.schema import Config
from cluster.console import say
from cluster.hardware import Gpu, available_host_bytes, local_gpus
from cluster.tools.doctor import host, libraries
from cluster.tools.doctor.nixl_loop import check_nixl_loops
from protocol.errors import SetupError
from worker.engines.external.checkpoint import CheckpointInfo
from worker.engines.external.gpu_checks import check_nvlink, check_precision, describe_gpus
from worker.engines.finding import Finding
from worker.engines.registry import resolve_engine
from worker.engines.trtllm.memory_fit import check_trtllm_fit


def run_doctor(config: Config) -> bool:
    """Prints each finding with its remedy. True if nothing failed."""
    levels = []
    for finding in examine(config, local_gpus()):
        say(str(finding))
        levels.append(finding.level)
    say(f"{levels.count('fail')} failed, {levels.count('warn')} warned, {levels.count('ok')} ok")
    return "fail" not in levels


def examine(config: Config, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    """A failure hides only the checks that depend on it."""
    pools = [pool for pool in config.pools.values() if pool.min_replicas]
    engines = {resolve_engine(pool.engine or config.engine, bool(gpus)) for pool in pools}
    yield from libraries.check_versions()
    if "trtllm" in engines:
        yield from libraries.check_trtllm()
    yield from describe_gpus(gpus)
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
        workers = ", ".join(f"{each.pool_name} on {each.engine.name}" for each in blueprint.pools)
        yield Finding("ok", "configuration", f"{config.model}: {workers}")
        yield from _check_capacity(blueprint, gpus)
        yield from _check_trtllm_pools(blueprint, gpus)
    if config.transfer.transport != "grpc":
        yield from check_nixl_loops(config.transfer, gpus, used=engines != {"trtllm"})


def _check_capacity(blueprint: Blueprint, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    try:
        check_gpus(blueprint, gpus)
        check_memory(blueprint, gpus, available_host_bytes())
    except SetupError as error:
        yield Finding.of_error("capacity", error)
    else:
        builtin = any(spec.engine.name == "builtin" for spec in blueprint.pools)
        detail = f"this machine has room for the {blueprint.worker_count} worker(s)"
        yield Finding("ok", "capacity", detail + (", with weights and KV" if builtin else ""))


def _check_trtllm_pools(blueprint: Blueprint, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    for spec in blueprint.pools:
        engine = spec.engine
        if engine.name == "trtllm" and engine.gpus and gpus:
            checkpoint = CheckpointInfo.read(engine.model.folder())
            gpu_bytes = int(min(gpu.free_bytes for gpu in gpus) * min(engine.gpus, 1))
            yield check_trtllm_fit(spec, checkpoint, gpu_bytes)
            yield from check_precision(spec, checkpoint, gpus)
            yield from check_nvlink(spec, gpus)
