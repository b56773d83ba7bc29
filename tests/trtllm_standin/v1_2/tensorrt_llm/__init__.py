from tests.trtllm_standin.modules import publish

__version__ = "1.2.1"
publish(__name__, newer=False)
