from tests.trtllm_standin.modules import publish

__version__ = "1.3.0rc29"
publish(__name__, newer=True)
