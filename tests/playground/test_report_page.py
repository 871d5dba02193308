"""A matrix's report.html in headless Chromium. .ci/checks/playground.sh runs this."""

import json
import subprocess
import sys

import pytest

from tests.api.harness import ROOT, environment
from tests.playground.browser import CRITIC, PHONE, ask, expect, finish

# Returns the states that a table's cells are in, and whether its scroll sign shows.
LOOK = """async (wide) => {
    await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)));
    const sign = wide.querySelector(".more").getBoundingClientRect();
    const [left, right] = [wide.getBoundingClientRect().left, sign.left];
    const states = [...wide.querySelectorAll("td")].map((cell) => {
        const range = document.createRange();
        range.selectNodeContents(cell);
        const text = range.getBoundingClientRect();
        const isBlank = getComputedStyle(cell).color === "rgba(0, 0, 0, 0)";
        if (isBlank || text.right <= left || text.left >= right) return "unseen";
        return text.left >= left - 1 && text.right <= right + 1 ? "whole" : "cut";
    });
    return [[...new Set(states)].sort(), document.elementFromPoint(sign.left + 9, sign.top + 9).className === "more"];
}"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    flags = ["--limit", "6", "--trace", "--device", "cpu", "--output", str(folder)]
    command = [sys.executable, "-m", "acdir_server", "matrix", "examples/demo_matrix.toml", *flags]
    subprocess.run(command, cwd=ROOT, env=environment(), check=True)
    return folder


@pytest.fixture
def opened(browser, report):
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    page.goto((report / "report.html").as_uri())
    yield page
    page.close()


def test_no_number_is_cut_and_a_table_that_scrolls_says_so(opened):
    table = opened.locator(".wide").first
    assert table.evaluate(LOOK) == [["whole"], False]
    opened.set_viewport_size(PHONE)
    assert opened.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    for left in (*range(0, 400, 37), 10_000):
        table.evaluate("(wide, left) => wide.scrollLeft = left", left)
        assert table.evaluate(LOOK) == [["unseen", "whole"], left < 10_000]


def test_a_replaced_token_is_legible_and_has_the_pass_that_the_playground_gives_it(opened, report, page):
    style = "(each) => [getComputedStyle(each).fontSize, getComputedStyle(each).verticalAlign]"
    assert opened.locator("pre del").first.evaluate(style) == opened.locator("pre").first.evaluate(style)

    cell = next(each for each in json.loads((report / "report.json").read_text())["cells"] if each["rescued"])
    lines = (report / cell["folder"] / "predictions.jsonl").read_text().splitlines()
    question = json.loads(lines[cell["rescued"][0]["index"]])["question"]
    passes = opened.locator(".problem").first.locator("tbody td:first-child").all_text_contents()
    ask(page, question, unmask_policy="threshold", **cell["swept"])
    finish(page)
    expect(page.locator(f"{CRITIC} .remasks button")).to_contain_text([f"Pass {each}:" for each in passes])
    assert passes
