"""The manual's links lead somewhere, and its generated page is current."""

import re
import runpy
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("acdir_server/**/*.md")])
SOURCE_FOLDERS = (".ci", "acdir_server", "docker", "examples", "metrics", "networks")
MARKDOWN = MarkdownIt().enable("table")


def links(page):
    inline = [child for token in MARKDOWN.parse(page.read_text()) for child in token.children or ()]
    return [each.attrs.get("href") or each.attrs["src"] for each in inline if each.type in ("link_open", "image")]


def anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    tokens = MARKDOWN.parse(page.read_text())
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    broken = []
    for link in links(page):
        url = urlsplit(link)
        target = page.parent / unquote(url.path) if url.path else page
        if not url.scheme and not (target.exists() and (not url.fragment or url.fragment in anchors(target))):
            broken.append(link)
    return broken


def test_a_missing_file_image_or_heading_is_found(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# `A` b-c!\n[1](#a-b-c) [2](page.md#a-b-c) [3](https://example.org) [4](#code) ![5](gone.png)\n"
        "```\n# code\n[6](in-code.md)\n```\n| a |\n|---|\n| [7](gone.md) |\n"
    )
    assert broken_links(page) == ["#code", "gone.png", "gone.md"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_and_anchors_exist(page):
    assert broken_links(page) == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / urlsplit(link).path for link in links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/**/*.md")) - linked == set()


def test_the_pages_that_the_source_names_exist():
    files = [file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*")]
    texts = [file.read_text() for file in files if file.suffix in (".py", ".sh", ".toml", ".yaml", ".js", ".html")]
    named = {name for text in texts for name in re.findall(r"\bdocs/[\w/]+\.md", text)}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_settings_page_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "generate_settings.py"))
    assert script["PAGE"].read_text() == script["render"](), "run: python docs/generate_settings.py"
