"""Private names of Ray and gRPC stay in one module each, and a missing one stops the start."""

import ast
import re
from pathlib import Path

import pytest
from grpc.aio import _server
from ray._private import state
from ray.serve._private import haproxy

from cluster.app import build
from cluster.config.schema import Config
from cluster.embedded.loopback import confine
from cluster.ray import remote, serve_controller
from cluster.ray.compat import check_ray
from protocol.errors import SetupError

CHECKOUT = Path(__file__).parents[3]
PACKAGES = ("baton", "cluster", "router", "prefill", "decode", "worker", "kvtransfer", "protocol")
HOMES = ("cluster/ray/compat.py", "protocol/grpc_compat.py")
PRIVATE_PATH = re.compile(r"\b(ray|grpc)([.:]\w+)*[.:](_(?!_)|experimental\b)")
USES_A_LIBRARY = re.compile(r"(ray|grpc)\b|cluster\.ray\.compat|protocol\.grpc_compat")


def is_private(name):
    return bool(name and re.match(r"_(?!_)|__ray_", name))


def private_uses(source):
    """Private paths in imports and strings, and, in a module that can hold one of the libraries'
    objects, private attributes and keywords that the module does not define itself."""
    nodes = list(ast.walk(ast.parse(source)))
    imports, strings, used, own = [], [], set(), set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imports += [prefix + alias.name for alias in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            strings.append(node.value)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            own.add(node.name)
        elif isinstance(node, ast.keyword):
            used.add(node.arg)
        elif isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            if owner == "self" and isinstance(node.ctx, ast.Store):
                own.add(node.attr)
            elif owner != "os":  # os._exit is public
                used.add(node.attr)
    found = [text for text in imports + strings if PRIVATE_PATH.search(text)]
    if any(map(USES_A_LIBRARY.match, imports)):
        found += filter(is_private, used - own)
    return found


def test_no_other_module_uses_a_private_name():
    sources = {
        str(path.relative_to(CHECKOUT)): path.read_text()
        for package in PACKAGES
        for path in (CHECKOUT / package).rglob("*.py")
        if "_pb2" not in path.name  # generated
    }
    uses = {
        name: found
        for name, source in sources.items()
        if re.search(r"\b(ray|grpc|grpc_compat)\b", source) and (found := private_uses(source))
    }
    assert sorted(uses) == sorted(HOMES), {k: v for k, v in uses.items() if k not in HOMES}


@pytest.mark.parametrize(
    "source",
    [
        "from ray._private.state import actors",
        "from ray.experimental import internal_kv",
        "import grpc.aio._server",
        "from ray import serve\nserve.context._get_global_client()",
        "import ray\nray.init(_temp_dir='/tmp')",
        "resolve_name('ray.serve._private.haproxy:HAProxyManager')",
        "from cluster.ray import compat\nclass A(Base):\n  def f(self): return self._haproxy",
    ],
)
def test_each_way_of_using_a_private_name_is_noticed(source):
    assert private_uses(source)


def test_the_installed_ray_has_every_name():
    assert check_ray() is None


@pytest.mark.parametrize(
    "start",
    [
        lambda: build({}),
        lambda: remote.serve(Config, "not an address", 0),
        serve_controller.prepare,
    ],
    ids=["serve run, serve deploy and KubeRay", "baton serve --address", "Serve's controller"],
)
def test_a_missing_name_stops_the_start_and_is_named(monkeypatch, start):
    monkeypatch.delattr(state, "actors")
    message = (
        r"Baton cannot tell which replicas have no node with Ray 2\.\S+, because "
        r"ray\._private\.state\.actors is missing\. Install a release of Ray from 2\.55\.1 to"
    )
    with pytest.raises(SetupError, match=message):
        start()


def test_an_attribute_that_a_constructor_no_longer_sets_is_named(monkeypatch):
    monkeypatch.setattr(haproxy.HAProxyApi, "__init__", lambda self: None)
    with pytest.raises(SetupError, match=r"supervise HAProxy .* no longer uses _proc"):
        check_ray()


def test_a_missing_grpc_name_is_named(monkeypatch):
    monkeypatch.delattr(_server, "Server")
    with pytest.raises(SetupError, match=r"on loopback with grpcio .*_server\.Server.* is missing"):
        confine()
