"""Takes the examples out of the manual, so that a test runs what a reader would copy."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```\n", re.MULTILINE | re.DOTALL)


def all_blocks(path):
    """Each block of a page as its language and its text, in order."""
    return _BLOCK.findall(path.read_text())


def without_blocks(text):
    """A comment in a code block looks like a heading. Blanks of the same length keep the offsets."""
    return _BLOCK.sub(lambda block: " " * (len(block[0]) - 1) + "\n", text)


def code_blocks(heading, language="yaml", page="how-to.md"):
    """The blocks in `language` under a heading, in order. Those of its subsections are among them."""
    found = [code for marked, code in _BLOCK.findall(_section(heading, page)) if marked == language]
    assert found, f"{page} has no {language} block under {heading!r}"
    return found


def _section(heading, page):
    """The text from a heading to the next one of its level or above."""
    text = (DOCS / page).read_text()
    prose = without_blocks(text)
    start = re.search(rf"^(#+) {re.escape(heading)}$", prose, re.MULTILINE)
    assert start, f"{page} has no heading {heading!r}"
    next_heading = re.compile(rf"^#{{1,{len(start[1])}}} ", re.MULTILINE)
    end = next_heading.search(prose, start.end())
    return text[start.end() : end.start() if end else None]
