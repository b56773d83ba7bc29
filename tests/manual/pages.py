"""The manual's pages, parsed as GitHub would parse them."""

import itertools
import re
import shlex
from collections import Counter
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *sorted(f"docs/{each.name}" for each in (ROOT / "docs").glob("*.md")),
]


@cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text())


def code_blocks(page, *languages):
    return [t.content for t in tokens(page) if t.type == "fence" and t.info in languages]


def code_spans(page):
    return [each.content for each in _inline(page) if each.type == "code_inline"]


def links(page):
    return [url for each in _inline(page) if (url := each.attrGet("href") or each.attrGet("src"))]


def anchors(page):
    """One for each heading. GitHub numbers a heading that is repeated."""
    found, seen = set(), Counter()
    for opening, inline in itertools.pairwise(tokens(page)):
        if opening.type == "heading_open":
            text = "".join(child.content for child in inline.children)
            slug = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
            seen[slug] += 1
    return found


def table_rows(page):
    """Each row of each table, as a mapping from its columns' headings to its cells' Markdown."""
    rows, headings, cells = [], [], []
    for opening, token in itertools.pairwise(tokens(page)):
        if opening.type in ("th_open", "td_open"):
            cells.append(token.content)
        elif token.type == "tr_close":
            if opening.type == "th_close":
                headings = cells
            else:
                rows.append(dict(zip(headings, cells, strict=True)))
            cells = []
    return rows


def shell_commands(page, program):
    """The arguments of each call of `program` in the page's shell blocks."""
    calls = []
    for block in code_blocks(page, "sh", "bash"):
        for words in _simple_commands(block):
            words = list(itertools.dropwhile(re.compile(r"\w+=").match, words))
            if words and Path(words[0]).name == program:
                calls.append(words[1:])
    return calls


def _inline(page):
    return [child for token in tokens(page) for child in token.children or ()]


def _simple_commands(script):
    """Split at line ends, pipes, redirections and `&&`."""
    operators = "();<>|&\n"
    # shlex would drop the line's end along with its comment.
    script = re.sub(r"(?m)(^|\s)# .*$", "", script.replace("\\\n", " "))
    lexer = shlex.shlex(script, posix=True, punctuation_chars=operators)
    lexer.whitespace, lexer.commenters, lexer.whitespace_split = " \t", "", True
    groups = itertools.groupby(lexer, lambda word: bool(word) and not word.strip(operators))
    return [list(words) for is_operator, words in groups if not is_operator]
