"""The rules, the dashboard and the manual name the metrics that a router has."""

import re

import yaml

from tests.monitoring.prometheus import ROOT, SHIPPED
from tests.support.models_stack import ModelsStack


async def test_every_metric_is_described_and_none_is_made_up(word_model):
    async with ModelsStack({"model": str(word_model), "models": {"chat": {}}}) as stack:
        names = set(
            re.findall(r"# TYPE baton_(\w+)", await (await stack.http.get("/metrics")).text())
        )
    assert names - set(re.findall(r"`(\w+)", (ROOT / "docs/metrics.md").read_text())) == set()
    for path in ("deploy/prometheus/alerts.yml", "deploy/grafana/baton.json", "docs/operations.md"):
        used = re.findall(r"baton_(\w+?)(?:_bucket|_count)?\b(?!\*)", (ROOT / path).read_text())
        assert used
        assert set(used) - names == set()


def test_every_alert_is_explained_and_tested():
    (group,) = yaml.safe_load((SHIPPED / "alerts.yml").read_text())["groups"]
    alerts = {rule["alert"] for rule in group["rules"]}
    for path in (ROOT / "docs/operations.md", SHIPPED / "alerts_test.yml"):
        assert set(re.findall(r"Baton[A-Z]\w+", path.read_text())) == alerts
