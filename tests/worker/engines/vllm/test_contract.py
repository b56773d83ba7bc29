from tests.worker.engines.contract import EngineContract


class TestWithAFake(EngineContract):
    pass
