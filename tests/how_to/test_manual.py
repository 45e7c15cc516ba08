"""The manual's links lead somewhere, and the messages that it quotes are the product's."""

import ast
import re

import pytest

from tests.support.manual import DOCS, without_blocks

ROOT = DOCS.parent
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
SOURCES = sorted((ROOT / "clusterrun").rglob("*.py"))


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"(?m)^#+ (.+)", without_blocks(page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def texts_in(source):
    """Its string literals and the fixed parts of its f-strings, without the docstrings."""
    nodes = list(ast.walk(ast.parse(source.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    return [value for value in constants if isinstance(value, str)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_link_is_dead(page):
    links = re.findall(r"\]\((?!https?:)(.+?)\)", without_blocks(page.read_text()))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", PAGES[0].read_text()))
    assert linked == {page.name for page in PAGES[1:]}


def test_the_source_names_only_pages_that_exist():
    named = {name for source in SOURCES for name in re.findall(r"\bdocs/[\w-]+\.md", source.read_text())}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_every_quoted_message_is_in_the_source():
    first_cells = re.findall(r"(?m)^\| (?!Message \|)(.+?) \|", (DOCS / "troubleshooting.md").read_text())
    quotes = [re.findall(r'"(.+?)"', cell) for cell in first_cells]
    assert quotes and all(quotes)
    texts = "\0".join(text for source in SOURCES for text in texts_in(source))
    texts += (ROOT / "slurm_templates/base.sbatch.j2").read_text()
    pieces = [piece for cell in quotes for quote in cell for piece in quote.split(" ... ")]
    assert [piece for piece in pieces if piece not in texts] == []
