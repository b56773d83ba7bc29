import pytest

from benchmarks import qwen3_moe
from benchmarks.llama_8b import CONFIG, write_config
from tests.worker.engines.builtin.helpers import make_spec, one_line_error
from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.sizing import GIB, Footprint, Precision, check_fit

MIXTRAL = CONFIG | {"model_type": "mixtral", "architectures": None}


def footprint(spec):
    return Footprint.of(spec, Architecture.read(spec.model.folder()))


@pytest.fixture
def llama_8b(tmp_path):
    return write_config(tmp_path)


def test_the_least_bytes_are_exactly_enough(llama_8b):
    spec = make_spec(llama_8b, kv_cache_tokens=8192, gpus=1)
    least = check_fit(spec, 80 * GIB)
    assert least - footprint(spec).working_bytes == 2 * 8_030_261_248 + GIB
    assert check_fit(spec, least) == least
    with one_line_error(r"weights 14\.96, KV cache 1\.00.*kv_cache_tokens"):
        check_fit(spec, least - 1)


@pytest.mark.parametrize(
    ("memory_gib", "remedy"),
    [(8, "smaller model"), (16, "step_tokens"), (24, "max_context_tokens")],
)
def test_the_remedy_fits_the_shortfall(llama_8b, memory_gib, remedy):
    spec = make_spec(llama_8b, kv_cache_tokens=None, gpus=1, max_context_tokens=131_072)
    with one_line_error(f"has {memory_gib}.00 GiB.*{remedy}"):
        check_fit(spec, memory_gib * GIB)


def test_a_gpu_pool_takes_what_is_left_unless_its_size_is_set(llama_8b):
    sizes = footprint(make_spec(llama_8b, kv_cache_tokens=None, gpus=0.5))
    used = (
        sizes.weight_bytes + sizes.working_bytes + sizes.pool_blocks(40 * GIB) * sizes.block_bytes
    )
    assert 0 <= 40 * GIB - used < sizes.block_bytes
    assert footprint(make_spec(llama_8b, kv_cache_tokens=41, gpus=1)).pool_blocks(40 * GIB) == 11


@pytest.mark.parametrize(("context_tokens", "pool_tokens"), [(256, 1024), (8192, 4096)])
def test_a_cpu_pool_holds_four_contexts_within_a_gibibyte(llama_8b, context_tokens, pool_tokens):
    spec = make_spec(llama_8b, kv_cache_tokens=None, max_context_tokens=context_tokens)
    assert footprint(spec).pool_blocks(500 * GIB) * spec.block_tokens == pool_tokens


def test_gpu_memory_utilization_leaves_the_rest_of_the_memory_free(llama_8b):
    def blocks(memory_gib, **pool):
        spec = make_spec(llama_8b, kv_cache_tokens=None, gpus=1, pool=pool)
        return footprint(spec).pool_blocks(memory_gib * GIB)

    assert blocks(80, gpu_memory_utilization=0.5) == blocks(40) < blocks(80)


def test_enable_lora_keeps_room_for_every_slot_before_there_is_an_adapter(llama_8b):
    room = {"enable_lora": True, "max_loaded_adapters": 4, "max_adapter_rank": 16}
    plain, roomy = (footprint(make_spec(llama_8b, gpus=1, pool=each)) for each in ({}, room))
    # A rank-16 adapter of all seven projections has 41,943,040 parameters, of two bytes each.
    assert roomy.weight_bytes - plain.weight_bytes >= 4 * 2 * 41_943_040


@pytest.mark.parametrize(
    ("model_type", "gpus", "asked", "dtype"),
    [
        ("llama", 1, "auto", "bfloat16"),
        ("granitemoe", 1, "auto", "float16"),
        ("granitemoe", 1, "bfloat16", "bfloat16"),
        ("granitemoe", 0, "auto", "float32"),
    ],
)
def test_the_default_dtype_follows_the_family_and_the_device(
    tmp_path, model_type, gpus, asked, dtype
):
    folder = write_config(tmp_path, CONFIG | {"model_type": model_type, "architectures": None})
    spec = make_spec(folder, gpus=gpus, dtype=asked)
    assert Precision.of(spec, Architecture.read(folder)).dtype == dtype


@pytest.mark.parametrize(
    ("config", "key", "ignored", "wide_parameters"),
    [
        (CONFIG, "modules_to_not_convert", ["lm_head", "model.layers.0.mlp.gate"], 0),
        (CONFIG, "ignored_layers", ["model.layers.1.mlp"], 3 * 4096 * 14_336),
        (CONFIG, "exclude_modules", ["model.layers.3?.*.o_proj"], 2 * 4096 * 4096),
        (CONFIG, "ignore", ["re:.*down_proj$"], 32 * 4096 * 14_336),
        (CONFIG, "ignore", ["q_proj"], 0),
        (qwen3_moe.CONFIG, "modules_to_not_convert", ["mlp.gate"], 0),
        (qwen3_moe.CONFIG, "modules_to_not_convert", ["layers.4.mlp"], 128 * 3 * 2048 * 768),
        (qwen3_moe.CONFIG, "ignore", ["re:.*down_proj"], 48 * 128 * 2048 * 768),
        (qwen3_moe.CONFIG, "ignore", ["layers.0.*.gate_proj"], 128 * 2 * 2048 * 768),
        (MIXTRAL, "ignore", ["re:.*gate"], 0),
        (MIXTRAL, "ignore", ["model.layers.0.mlp.experts"], 8 * 3 * 4096 * 14_336),
    ],
)
def test_layers_that_an_fp8_checkpoint_left_unquantised_take_two_bytes(
    tmp_path, config, key, ignored, wide_parameters
):
    def weight_bytes(stated, **fields):
        write_config(tmp_path, config | {"quantization_config": {"quant_method": "fp8"} | stated})
        return footprint(make_spec(tmp_path, gpus=1, **fields)).weight_bytes

    assert weight_bytes({key: ignored}) - weight_bytes({}) == wide_parameters
    assert weight_bytes({key: ignored}, quantization="fp8") == weight_bytes({})


@pytest.mark.parametrize("ignored", ["lm_head", [1], ["re:("]])
def test_a_bad_list_of_unquantised_layers_is_refused(tmp_path, ignored):
    stated = {"quant_method": "fp8", "ignore": ignored}
    with one_line_error("list of unquantised modules is bad"):
        Architecture.read(write_config(tmp_path, CONFIG | {"quantization_config": stated}))
