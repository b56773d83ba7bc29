"""The manual's YAML examples are configuration files that Baton loads."""

import re

import pytest
from msgspec import inspect

from cluster.config.file import read_config
from cluster.config.schema import Config
from tests.manual.pages import PAGES, code_blocks, table_rows


def has_key(kind, path):
    """`NAME` in the path stands for a key that the user chooses."""
    match kind:
        case _ if not path:
            return True
        case inspect.DictType():
            return path[0] == "NAME" and has_key(kind.value_type, path[1:])
        case inspect.StructType():
            return any(f.name == path[0] and has_key(f.type, path[1:]) for f in kind.fields)
    return False


@pytest.mark.parametrize("page", [page for page in PAGES if code_blocks(page, "yaml")])
def test_each_yaml_example_loads(page, tmp_path):
    for number, example in enumerate(code_blocks(page, "yaml"), 1):
        path = tmp_path / f"example-{number}.yaml"
        path.write_text(example)
        read_config(path)


def test_keys_offered_in_place_of_other_servers_flags_exist():
    cells = " ".join(row["Baton"] for row in table_rows("docs/migrating.md"))
    offered = set(re.findall(r"`([a-z][\w.]*)(?:`|: )", cells)) - {"false"}
    assert "pools.NAME.kv_dtype" in offered
    schema = inspect.type_info(Config)
    assert [key for key in offered if not has_key(schema, key.split("."))] == []
