"""All that the playground shows can be seen and reached, on a phone too. .ci/checks/playground.sh runs this."""

import itertools
import re

import pytest

from tests.playground.browser import ACTOR, CRITIC, PHONE, RESCUE, add_to_requests, ask, expect, finish, visit

PLAY_THROUGH = """(canvas) => {
    const scrubber = document.getElementById("scrubber");
    return Array.from({ length: Number(scrubber.max) }, (_, index) => {
        scrubber.value = index + 1;
        scrubber.dispatchEvent(new Event("input"));
        return canvas.scrollTop;
    });
}"""


def contrast(*colours):
    def luminance(colour):
        shares = [int(each) / 255 for each in colour.removeprefix("rgb(").removesuffix(")").split(",")]
        linear = [each / 12.92 if each <= 0.04045 else ((each + 0.055) / 1.055) ** 2.4 for each in shares]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    darker, lighter = sorted(map(luminance, colours))
    return (lighter + 0.05) / (darker + 0.05)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_defaults_have_enough_contrast(page, scheme):
    page.emulate_media(color_scheme=scheme)
    colours = page.locator("[name=gen_length]").evaluate(
        "(field) => [getComputedStyle(field, '::placeholder').color, getComputedStyle(field).backgroundColor]"
    )
    assert contrast(*colours) >= 4.5


def test_a_phone_shows_the_whole_prompt_the_whole_table_and_the_focus(page):
    def lengthen(route):
        route.fulfill(body=route.fetch().text().replace('"token":"', '"token":"<|endoftext|>'))

    page.route("**/chat/completions", lengthen)
    page.set_viewport_size(PHONE)
    page.get_by_role("button", name=RESCUE["name"]).click()
    finish(page)
    assert page.locator("#prompt").evaluate("(field) => field.scrollHeight <= field.clientHeight")
    page.locator(".remasks button").first.click()
    page.press("#scrubber", "ArrowRight")
    expect(page.locator(f"{CRITIC} tbody")).to_contain_text("refill")
    assert page.locator(f"{CRITIC} .events").evaluate("(table) => table.scrollWidth <= table.clientWidth")

    page.locator(f"{ACTOR} .events").focus()
    stops = 0
    while page.evaluate("Boolean(document.activeElement.closest('.pane'))"):
        focused, player = page.locator(":focus").bounding_box(), page.locator(".player").bounding_box()
        assert focused["y"] >= player["y"] + player["height"]
        # The stop before this one now lies under the player.
        page.evaluate("scrollBy(0, document.activeElement.getBoundingClientRect().top - 100)")
        page.keyboard.press("Shift+Tab")
        stops += 1
    assert stops >= 3


def test_panes_stay_aligned_and_one_that_never_started_says_so(page):
    page.set_viewport_size({"width": 860, "height": 700})
    ask(page, gen_length=16, count_logit_bias="0,50,0")
    finish(page)
    title, figures = (page.locator(f"{CRITIC} {part}").bounding_box() for part in ("h2", ".figures"))
    assert figures["y"] > title["y"] + title["height"] / 2, "the figures must wrap for this test"
    for part in (".canvas", ".answer"):
        assert len({page.locator(f"{pane} {part}").bounding_box()["y"] for pane in (CRITIC, ACTOR)}) == 1
    expect(page.locator(f"{ACTOR} thead")).to_be_hidden()

    ask(page, gen_length=3000, block_steps=32)
    expect(page.locator(f"{CRITIC} .figures")).to_contain_text("so far")
    page.click("#stop")
    expect(page.locator(f"{ACTOR} .figures")).to_have_text("stopped")
    assert page.inner_text(ACTOR).split("\n\n") == ["Actor only", "stopped", "This run did not start."]


def test_the_view_is_steady_while_dream_fills_a_canvas_on_a_phone(locked, family_server):
    page = locked
    page.set_viewport_size(PHONE)
    visit(page, family_server("dream"))
    add_to_requests(page, ignore_eos=True)
    for block, steps in ((512, 32), (32, 2)):
        ask(page, "Hello", remask_method="actor_only", gen_length=512, block_length=block, block_steps=steps)
        finish(page)
        scrolls = page.locator(".canvas").evaluate(PLAY_THROUGH)
        moves = [after - before for before, after in itertools.pairwise(scrolls)]
        assert len(moves) > 20 and any(moves) == (block < 512)
        assert min(moves) > -30  # It goes back only by a line that tokens narrower than masks have freed.


def test_a_long_reply_has_one_tab_stop_for_its_revisions_and_draws_no_unreached_masks(locked, family_server):
    page = locked
    visit(page, family_server("sdar"))
    add_to_requests(page, max_tokens=40, min_tokens=40)
    ask(page, "Hello", remask_method="low_confidence", gen_length=30_000)
    finish(page)
    pane = page.locator("[data-method=low_confidence]")
    expect(pane.locator(".canvas .token")).to_have_count(128)
    expect(pane.locator(".rest")).to_have_text(re.compile(r"and 29,87\d more masks"))

    buttons = pane.locator(".remasks button")
    assert buttons.count() > 30
    buttons.first.focus()
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 700})
        for key in ("End", "ArrowLeft", "Home", "ArrowRight"):
            page.keyboard.press(key)
            sliced = pane.locator(".remasks .row").evaluate("""(row) => {
                const edges = [row.getBoundingClientRect().top, row.getBoundingClientRect().bottom];
                const boxes = [...row.children].map((each) => each.getBoundingClientRect());
                return boxes.filter((box) => edges.some((edge) => box.top < edge && edge < box.bottom)).length;
            }""")
            assert sliced == 0
    page.keyboard.press("Enter")
    expect(page.locator("#position")).to_contain_text(buttons.nth(1).text_content().split(":")[0] + " of")
    page.keyboard.press("Tab")
    expect(pane.locator(".events")).to_be_focused()
    page.keyboard.press("Shift+Tab")
    expect(buttons.nth(1)).to_be_focused()


def test_two_long_answers_are_compared_in_bounded_memory(page):
    marked = page.evaluate("""async () => {
        const { compare } = await import("./playground/trace.js");
        const [same, left, right] = ["a ", "b ", "c "].map((word) => word.repeat(50000));
        const count = (texts) => compare(...texts).map((pieces) => pieces.filter((each) => each.differs).length);
        return [[same + "x y", same + "z y"], [same + left, same + right]].map(count);
    }""")
    assert marked == [[1, 1], [50000, 50000]]
