from tests.support.dialect_models import dialect_models  # noqa: F401 (a fixture)
