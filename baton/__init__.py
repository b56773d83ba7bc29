"""Baton's Python API: run a disaggregated serving cluster from a notebook, a script or a test.

    with baton.serve("HuggingFaceTB/SmolLM2-135M-Instruct") as cluster:
        print(cluster.url)

The cluster runs in processes of its own, so this package imports neither Ray nor torch.
"""

from importlib.metadata import version as _version

from baton._config import Config
from baton._errors import SetupError
from baton._serving import Cluster, serve

__all__ = ["Cluster", "Config", "SetupError", "__version__", "serve"]
__version__ = _version("baton-serve")
