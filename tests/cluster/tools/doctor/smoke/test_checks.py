"""The checks against a real router and workers without Ray, sound and then broken in one way."""

import pytest

from cluster.config.schema import Config
from cluster.tools.doctor.smoke import checks
from cluster.tools.doctor.smoke.client import Client
from kvtransfer.leases import LeaseTable
from tests.support.stack import MODEL, Stack
from tests.support.tiny_models import save_tiny_model
from tests.support.word_model import save_byte_tokenizer, save_weightless_model
from tests.support.workers import BLOCK_TOKENS, worker_spec
from tests.trtllm_standin import executor, installed, llm
from tests.trtllm_standin.guides import Guides
from tests.trtllm_standin.kv_cache import BlockCache
from tests.worker.engines.trtllm.helpers import save_adapter
from tests.worker.engines.vllm.fake import fake_library
from worker.engines.sim.settings import SimSettings
from worker.engines.trtllm import shared_runtime
from worker.engines.vllm.definition import VllmDefinition
from worker.engines.vllm.library import VllmLibrary

pytestmark = pytest.mark.heavy
CORE = {"local reply": "pass", "hand-off": "pass", "cancellation": "pass", "cache hit": "pass"}


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(shared_runtime, "LAST_COPY_S", 0)


@pytest.fixture
def byte_model(tmp_path):
    return save_byte_tokenizer(save_weightless_model(tmp_path / "model"))


async def smoke(model, engine, roles=("prefill", "decode"), **options):
    """Each check's finding, by its topic."""
    specs = [worker_spec(model, role, engine, **options) for role in roles]
    pools = {each.pool_name: each.engine.pool for each in specs}
    config = Config(served_name=MODEL, block_tokens=BLOCK_TOKENS, pools=pools)
    async with Stack(*specs, split="never") as stack, Client(stack.url, "unused") as client:

        async def split_always():
            stack.router.model.dispatcher.placement._split = "always"
            stack.control_plane.listed[:] = [{"id": "the next router"}]

        found = checks.Checks(client, config, split_always).run()
        return {each.topic: each async for each in found}


def levels(findings):
    return {topic: each.level for topic, each in findings.items()}


async def test_sim_passes_and_skips_what_it_lacks(word_model):
    findings = await smoke(word_model, "sim")
    assert levels(findings) == CORE | {"guided output": "skip"}
    assert findings["hand-off"].detail.startswith("4 of 4 replies equal the local ones")
    assert "sim engine does not support" in findings["guided output"].detail


async def test_with_one_role_there_is_no_hand_off_to_try(word_model):
    findings = await smoke(word_model, "sim", roles=["decode"])
    skipped = dict.fromkeys(("hand-off", "cancellation", "guided output"), "skip")
    assert levels(findings) == CORE | skipped


async def test_builtin_passes(tmp_path):
    save_tiny_model(tmp_path, "llama")
    findings = await smoke(save_byte_tokenizer(tmp_path), "builtin")
    assert levels(findings) == CORE | {"guided output": "pass"}, findings


@pytest.mark.parametrize("line", ["1.2", "1.3"])
async def test_the_tensorrt_llm_stand_ins_pass(byte_model, tmp_path, line):
    with installed(line):
        pool = {"adapters": {"sql": save_adapter(tmp_path / "sql")}}
        findings = await smoke(byte_model, "trtllm", pool=pool)
    assert levels(findings) == CORE | {"guided output": "pass", "adapter sql": "pass"}, findings
    assert "4 of 4 were handed off" in findings["guided output"].detail
    assert "0 of 4 were handed off" in findings["adapter sql"].detail


async def test_the_vllm_fake_passes_but_for_the_grammars_that_it_ignores(byte_model, monkeypatch):
    library = fake_library()
    monkeypatch.setattr(VllmLibrary, "load", lambda: library)
    monkeypatch.setattr(VllmDefinition, "is_installed", lambda _: True)
    findings = await smoke(byte_model, "vllm")
    assert levels(findings) == CORE | {"guided output": "fail"}, findings


async def test_kv_that_arrives_changed_fails_the_hand_off(word_model, monkeypatch):
    monkeypatch.setattr(executor, "fetch", lambda *args, read=executor.fetch: read(*args) ^ 1)
    with installed("1.3"):
        findings = await smoke(word_model, "trtllm")
    assert findings["local reply"].level == "pass"
    assert str(findings["hand-off"]).startswith("fail hand-off: 4 of 4 replies differ")


async def test_a_broken_link_fails_although_the_replies_are_right(word_model, monkeypatch):
    def receive(self, request):
        self._fail(request, "Error in kv cache transfer")

    monkeypatch.setattr(executor.Executor, "_receive", receive)
    with installed("1.3"):
        findings = await smoke(word_model, "trtllm")
    assert str(findings["hand-off"]).startswith("fail hand-off: only 0 of 4 were handed off")


async def test_a_lease_that_is_never_released_fails_the_cancellation(word_model, monkeypatch):
    monkeypatch.setattr(checks, "SETTLE_S", 0.5)
    monkeypatch.setattr(LeaseTable, "release", lambda *_: True)
    findings = await smoke(word_model, "sim", sim=SimSettings(step_ms=1))
    assert findings["cancellation"].level == "fail"
    assert "has leases" in findings["cancellation"].detail


async def test_each_broken_feature_fails_its_own_check(byte_model, tmp_path, monkeypatch):
    monkeypatch.setattr(BlockCache, "store", lambda *_: None)
    monkeypatch.setattr(Guides, "scores", lambda *_: None)
    # As inside a CUDA graph on 1.2.
    submit = llm.Llm13.generate_async
    monkeypatch.setattr(
        llm.Llm13, "generate_async", lambda *a, lora_request, **others: submit(*a, **others)
    )
    with installed("1.3"):
        pool = {"adapters": {"sql": save_adapter(tmp_path / "sql")}}
        findings = await smoke(byte_model, "trtllm", pool=pool)
    failed = {topic: each.detail for topic, each in findings.items() if each.level == "fail"}
    assert failed.keys() == {"cache hit", "guided output", "adapter sql"}
    assert "computed twice" in failed["cache hit"]
    assert "does not fit its JSON schema" in failed["guided output"]
    assert "those of the model without it" in failed["adapter sql"]
