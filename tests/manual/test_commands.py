"""The commands that the manual shows exist, and take the arguments that it gives them."""

import importlib
import re

import pytest
import typer.main

from cluster.cli.app import app
from tests.manual.pages import PAGES, ROOT, code_blocks, code_spans, shell_commands, table_rows

BATON = typer.main.get_command(app)
FLAG = re.compile(r"(?<![\w-])--?[a-z][a-z-]*")


def flags_of(command):
    return {"--help"} | {flag for p in command.params for flag in (*p.opts, *p.secondary_opts)}


def mentions(page, program):
    """What follows the program's name in inline code and in synopses, which may be incomplete."""
    texts = code_spans(page) + code_blocks(page, "", "text")
    return [text.split(maxsplit=1)[1] for text in texts if re.match(rf"{program} [a-z-]", text)]


def test_the_first_commands_that_a_reader_runs_are_found():
    assert shell_commands("README.md", "make") == [["serve"], ["test"]]
    assert ["render", "ray-up", "-c", "baton.yaml"] in shell_commands("README.md", "baton")
    assert ["status", "--watch"] in shell_commands("docs/quickstart.md", "baton")


@pytest.mark.parametrize("page", PAGES)
def test_baton_parses_each_command_line(page):
    for name, *arguments in shell_commands(page, "baton"):
        if name not in flags_of(BATON):
            # This raises for an unknown flag, a missing argument or a value of the wrong type.
            BATON.commands[name].make_context(name, arguments)


@pytest.mark.parametrize("page", PAGES)
def test_subcommands_and_flags_in_the_text_exist(page):
    for mention in mentions(page, "baton"):
        name = mention.split()[0]
        command = BATON if name.startswith("-") else BATON.commands[name]
        own_part = re.split(r"&&| \| ", mention)[0]
        assert set(FLAG.findall(own_part)) <= flags_of(command), mention


def test_flags_offered_in_place_of_other_servers_flags_exist():
    cells = " ".join(row["Baton"] for row in table_rows("docs/migrating.md"))
    offered = set(FLAG.findall(cells))
    assert "--prefill" in offered
    assert offered <= flags_of(BATON.commands["serve"])


@pytest.mark.parametrize("page", PAGES)
def test_make_targets_exist(page):
    targets = set(re.findall(r"(?m)^([\w-]+):(?!=)", (ROOT / "Makefile").read_text()))
    calls = shell_commands(page, "make") + [each.split() for each in mentions(page, "make")]
    assert {arguments[0] for arguments in calls} <= targets


@pytest.mark.parametrize("page", PAGES)
def test_benchmarks_and_other_modules_that_are_run_exist(page):
    # A capital letter marks a placeholder, as in `benchmarks.NAME`.
    pattern = r"python -m ((?:benchmarks|tests)(?:\.[a-z]\w*)+)"
    modules = re.findall(pattern, (ROOT / page).read_text())
    for module in modules:
        importlib.import_module(module)
