import pytest_asyncio

from tests.support.api_stack import ApiStack
from tests.support.dialect_models import dialect_models  # noqa: F401 (a fixture)
from tests.support.kserve import WITH_GRPC


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def words(word_model):
    api = {"model_aliases": ("ensemble", "org/name")}
    async with ApiStack(word_model, api=api, **WITH_GRPC) as stack:
        yield stack


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def hermes(dialect_models):  # noqa: F811
    async with ApiStack(dialect_models["hermes"]) as stack:
        yield stack
