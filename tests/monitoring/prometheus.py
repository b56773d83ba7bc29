"""Debian's Prometheus, run with the shipped configuration, and the dashboard's queries."""

import json
import math
import subprocess
import urllib.parse
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import yaml

from tests.support.cluster import free_port
from tests.support.observed import require_program
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
SHIPPED = ROOT / "deploy/prometheus"
# Their metrics exist only if the configuration has `models`.
PANELS_THAT_NEED_MODELS = [
    "Model states",
    "Prefix cache hit rate by model",
    "Traffic shares, as served",
]


def dashboard_queries():
    panels = json.loads((ROOT / "deploy/grafana/baton.json").read_text())["panels"]
    return {
        (panel["title"], target["legendFormat"]): target["expr"]
        .replace("$job", "baton")
        .replace("$__rate_interval", "5m")
        for panel in panels
        for target in panel.get("targets", [])
    }


class Prometheus:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def get(self, path, **params):
        url = f"{self.url}/api/v1/{path}?{urllib.parse.urlencode(params)}"
        with urllib.request.urlopen(url, timeout=30) as response:
            return json.load(response)["data"]

    def values(self, query):
        """Of each series, in order, less those that are no number."""
        values = (float(each["value"][1]) for each in self.get("query", query=query)["result"])
        return sorted(filter(math.isfinite, values))

    def has_targets(self, count):
        try:
            return len(self.values("count_over_time(up[1m]) > 2 and up == 1")) == count
        except OSError:
            return False

    def empty_panels(self):
        return [name for name, query in dashboard_queries().items() if not self.values(query)]

    def rule_errors(self):
        (group,) = self.get("rules")["groups"]
        return [rule for rule in group["rules"] if rule["health"] != "ok"]


@contextmanager
def run_prometheus(folder, api_url, key=None, routers=2):
    """Only the address, the key and the pace differ from what is shipped."""
    require_program("prometheus", "prometheus")
    config = yaml.safe_load((SHIPPED / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "1s"}
    config["rule_files"] = [str(SHIPPED / each) for each in config["rule_files"]]
    (job,) = config["scrape_configs"]
    (discovery,) = job["http_sd_configs"]
    discovery["url"] = discovery["url"].replace("http://127.0.0.1:8000", api_url)
    discovery["refresh_interval"] = "2s"
    if key:
        job["authorization"] = discovery["authorization"] = {"type": "Bearer", "credentials": key}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    port = free_port()
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    process = subprocess.Popen([*command, f"--web.listen-address=127.0.0.1:{port}"], cwd=folder)
    try:
        prometheus = Prometheus(port)
        wait_until(lambda: prometheus.has_targets(routers))
        yield prometheus
    finally:
        process.kill()
        process.wait()
