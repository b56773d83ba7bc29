import random
from hashlib import sha256

import pytest

from cluster.config.blueprint import draw_blueprint
from cluster.config.preflight import check_blueprint
from cluster.config.schema import Config
from protocol.errors import RequestError, SetupError
from router.tenants.directory import Directory, exposure_warning
from router.tenants.settings import TenantSettings
from router.tenants.tenant import Tenant
from router.tenants.usage import Usage

A, B = TenantSettings("a", "KEY_A"), TenantSettings("b", "KEY_B")


class Clock:
    now_s = 0.0

    def __call__(self):
        return self.now_s


def digest_of(key):
    return sha256(key.encode()).hexdigest()


def limited(clock, **limits):
    return Tenant(TenantSettings("a", "KEY_A", **limits), b"a", clock)


def wait_s(action, *args):
    with pytest.raises(RequestError) as refusal:
        action(*args)
    assert (refusal.value.status, refusal.value.code) == (429, "rate_limit_exceeded")
    return refusal.value.retry_after_s


def test_a_refused_prompt_is_told_exactly_when_it_will_fit():
    tenant = limited(clock := Clock(), tokens_per_minute=600)
    tenant.reserve(500)
    assert wait_s(tenant.reserve, 300) == 20
    clock.now_s = 19.9
    wait_s(tenant.reserve, 300)
    clock.now_s = 20.1
    tenant.reserve(300)


def test_a_reply_under_way_runs_up_a_debt():
    tenant = limited(Clock(), tokens_per_minute=600)
    tenant.usage.completion_tokens += 899
    assert wait_s(tenant.enter) == 30
    assert tenant.active_requests == 0


def test_a_prompt_that_never_ran_is_given_back():
    tenant = limited(Clock(), tokens_per_minute=600)
    tenant.reserve(600)
    tenant.settle(600, Usage())
    tenant.reserve(600)
    tenant.settle(600, Usage(prompt_tokens=600))
    assert wait_s(tenant.reserve, 600) == 60


def test_a_prompt_above_the_limit_runs_on_a_full_bucket_and_is_paid_for():
    tenant = limited(Clock(), tokens_per_minute=600)
    tenant.reserve(1200)
    assert wait_s(tenant.reserve, 600) == 120


def test_a_tenant_that_always_asks_gets_its_rate_and_saves_up_one_minute_at_most():
    tenant, rng = limited(clock := Clock(), tokens_per_minute=6000), random.Random(0)
    clock.now_s = 1e6
    while clock.now_s < 1e6 + 3600:
        clock.now_s += rng.random()
        try:
            tenant.reserve(prompt_tokens := rng.randint(1, 300))
        except RequestError:
            continue
        tenant.usage.completion_tokens += rng.randint(1, 300)
        tenant.settle(prompt_tokens, Usage(prompt_tokens))
    used = tenant.usage.prompt_tokens + tenant.usage.completion_tokens
    assert used == pytest.approx(61 * 6000, abs=400)


def test_every_key_of_a_tenant_finds_it_and_nothing_else_does():
    directory = Directory([A, B], {"KEY_A": "old, new\n", "KEY_B": "b"}, Clock())
    headers = ["Bearer old", "bearer  new", "Bearer b"]
    assert [directory.authenticate(each).name for each in headers] == ["a", "a", "b"]
    for header in (
        None,
        "",
        "Bearer",
        "Bearer ",
        "Bearer old, new",
        "Bearer ol",
        "Basic b",
        "b",
        "Bearer é",
    ):
        with pytest.raises(RequestError) as refusal:
            directory.authenticate(header)
        assert refusal.value.status == 401


def test_a_salt_outlasts_the_key_and_cannot_be_derived_without_the_clusters_secret():
    def salt(key, secret):
        return Directory([A], {"KEY_A": key}, Clock(), secret).tenants[0].cache_salt(None)

    assert salt("old", b"one") == salt("new", b"one") != salt("new", b"two")


def test_a_key_may_be_given_as_its_digest_beside_a_variable():
    digests = (sha256(b"one").hexdigest(), sha256(b"two").hexdigest().upper())
    tenants = [TenantSettings("a", "KEY_A", digests), TenantSettings("b", None, digest_of("b"))]
    directory = Directory(tenants, {"KEY_A": "three"}, Clock())
    assert [directory.tenant_of(key).name for key in ("one", "two", "three", "b")] == [*"aaab"]
    with pytest.raises(RequestError):
        directory.tenant_of(digests[0])


def test_an_update_keeps_a_tenants_debt_and_a_broken_one_changes_nothing():
    def settings(key, per_minute):
        return [TenantSettings("a", api_key_sha256=digest_of(key), tokens_per_minute=per_minute)]

    directory = Directory(settings("old", 600), {}, Clock())
    directory.tenant_of("old").reserve(600)
    directory.update(settings("new", 1200))
    with pytest.raises(SetupError):
        directory.update([*settings("newer", 6000), B])
    assert wait_s(directory.tenant_of("new").reserve, 1200) == 30
    for key in ("old", "newer"):
        with pytest.raises(RequestError):
            directory.tenant_of(key)


def test_with_no_tenants_anyone_may_call_and_choose_any_priority():
    anyone = Directory([], {}, Clock()).authenticate(None)
    assert (anyone.admin, anyone.cache_salt(None), anyone.priority(-3)) == (True, "", 3)
    assert anyone.cache_salt("x") not in ("", anyone.cache_salt("y"))


@pytest.mark.parametrize(
    ("tenants", "keys", "cause"),
    [
        ([A], {}, "KEY_A holds no key"),
        ([A], {"KEY_A": " , "}, "KEY_A holds no key"),
        ([A], {"KEY_A": "secret key"}, "has a space"),
        ([A, B], {"KEY_A": "secret", "KEY_B": "b,secret"}, "a and b have the same key"),
        ([A, TenantSettings("a", "KEY_B")], {"KEY_A": "a"}, "two tenants are named a"),
        ([TenantSettings('a"\n', "KEY_A")], {"KEY_A": "a"}, "cannot be named"),
        ([TenantSettings("a")], {}, "give it a key"),
        ([TenantSettings("a", None, "sk-secret")], {}, "64 hexadecimal digits"),
        ([TenantSettings("a", None, digest_of(""))], {}, "digest of an empty key"),
        ([A, TenantSettings("b", None, digest_of("x"))], {"KEY_A": "x"}, "have the same key"),
        ([TenantSettings("a", "sk-secret")], {}, "name of an environment variable"),
    ],
)
def test_a_bad_tenant_stops_the_start_in_one_line_that_shows_no_key(
    word_model, monkeypatch, tenants, keys, cause
):
    monkeypatch.delenv("KEY_A", raising=False)
    for name, key in keys.items():
        monkeypatch.setenv(name, key)
    config = Config(model=str(word_model), engine="sim", tenants=tenants)
    with pytest.raises(SetupError, match=cause) as error:
        check_blueprint(draw_blueprint(config, 0))
    assert not {"\n", "secret"} & {*str(error.value), *str(error.value).replace("-", " ").split()}


def test_only_an_open_port_beyond_loopback_is_warned_of():
    hosts = ["127.0.0.1", "127.8.0.1", "::1", "localhost", "0.0.0.0", "::", "gpu-node"]
    assert [host for host in hosts if exposure_warning(host, [])] == hosts[4:]
    assert exposure_warning("0.0.0.0", [A]) is None
