import openai
import pytest

from tests.support.cluster import run_cluster


@pytest.mark.slow
def test_a_cluster_starts_with_tenants_and_no_admin(tmp_path, word_model):
    tenants = [{"name": "a", "api_key_env": "KEY_A"}]
    config = {"model": str(word_model), "served_name": "m", "engine": "sim", "tenants": tenants}
    with run_cluster(tmp_path, config, env={"KEY_A": "the-secret"}) as cluster:
        client = cluster.client.with_options(api_key="the-secret")
        assert client.completions.create(model="m", prompt="a").usage.completion_tokens == 16
        with pytest.raises(openai.AuthenticationError):
            cluster.client.models.list()
    assert "$KEY_A" in cluster.output
    assert "the-secret" not in cluster.output
