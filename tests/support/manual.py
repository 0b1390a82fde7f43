"""The README and the pages under docs/, as a Markdown parser reads them."""

from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]


@cache
def tokens(page):
    """Of blocks, each followed by those of its text."""
    blocks = MarkdownIt().enable("table").parse(page.read_text())
    return [each for block in blocks for each in (block, *(block.children or ()))]


def blocks(page, language):
    return [each.content for each in tokens(page) if each.type == "fence" and each.info == language]


def spans(page):
    return [each.content for each in tokens(page) if each.type == "code_inline"]
