"""The playground in headless Chromium. .ci/checks/playground.sh runs this.

With ACDIR_SCREENSHOT=docs/playground.png, it also takes the manual's picture.
"""

import json
import os

from acdir_server.api.playground import EXAMPLES
from tests.api.harness import QUESTION, Server, tiny_flags, wait_for
from tests.playground.browser import ACTOR, CRITIC, PHONE, RESCUE, ask, choose, error_at, expect, finish, visit
from tests.playground.conftest import KEY


def test_the_rescue_is_shown_side_by_side_and_can_be_scrubbed(page, server):
    page.get_by_role("button", name=RESCUE["name"]).click()
    finish(page)
    for pane, method in ((ACTOR, "actor_only"), (CRITIC, "count_set")):
        choice = server.choice(RESCUE["prompt"], remask_method=method, trace=True)
        text, row = choice["message"]["content"], choice["acdir"]
        assert page.text_content(f"{pane} .answer") == text and page.text_content(f"{pane} .canvas").startswith(text)
        assert page.text_content(f"{pane} .figures").startswith(f"{row['forward_passes']} passes · ")
    assert RESCUE["answer"] == page.locator(f"{CRITIC} mark").all_text_contents()[-1]
    assert page.locator(f"{CRITIC} .changed").count() and not page.locator(f"{ACTOR} .changed").count()
    expect(page.locator("#verdict")).to_contain_text("The answers differ")
    if path := os.environ.get("ACDIR_SCREENSHOT"):
        page.fill("#scrubber", "13")
        page.locator("#scrubber").blur()
        page.screenshot(path=path, full_page=True)

    step = next(step for step in row["trace"] if step["remasks"])
    page.locator(".remasks button").first.click()
    expect(page.locator("#position")).to_contain_text(f"Pass {step['pass'] + 1} of")
    assert sorted(page.locator(f"{CRITIC} .remasked").all_text_contents()) == sorted(
        it["token"] for it in step["remasks"]
    )
    assert f"{step['remasks'][0]['score']:.2f}" in page.text_content(f"{CRITIC} tbody")
    page.press("#scrubber", "Home")
    expect(page.locator(f"{CRITIC} .mask")).to_have_count(row["gen_length"])


def test_a_wrong_key_is_named_and_everything_works_by_keyboard(locked):
    page, keys = locked, locked.keyboard
    page.set_viewport_size(PHONE)
    ask(page)
    expect(error_at(page, "#key")).to_contain_text("needs its API key")
    page.evaluate("document.querySelector('details').open = false; document.getElementById('prompt').value = ''")
    keys.type("wröng ☃\n")
    expect(error_at(page, "#key")).to_contain_text("refuses this API key")
    expect(page.locator("#error")).to_be_in_viewport(ratio=1)
    keys.press("Control+a")
    keys.type(KEY + "\n")
    expect(page.locator("#prompt")).to_be_focused()
    keys.type(QUESTION)
    keys.press("Control+Enter")
    expect(page.locator("#verdict")).not_to_be_empty()
    for _ in range(len(EXAMPLES["demo"]) + 4):
        keys.press("Tab")
    expect(page.locator("#scrubber")).to_be_focused()
    for key in ("Home", "ArrowRight", "ArrowRight"):
        keys.press(key)
    expect(page.locator("#position")).to_contain_text("Pass 2 of")
    keys.press("Shift+Tab")
    keys.press("Space")
    expect(page.locator(f"{CRITIC} .canvas")).to_contain_text("The answer is 42.")


def test_the_canvas_fills_while_the_server_works_and_stop_cancels(page, server):
    ask(page, gen_length=3000, block_steps=32, seed=808, count_logit_bias="0,50,0")
    expect(page.locator(f"{CRITIC} .token:not(.mask)").first).to_be_visible()
    assert server.health()["running"] == 1
    page.get_by_role("button", name="Stop").click()
    assert wait_for(lambda: server.rows(seed=808))[0]["status"] == "cancelled"
    expect(page.locator(f"{CRITIC} .figures")).to_have_text("stopped")


def test_a_refusal_stands_at_its_field_and_the_last_result_stays(page):
    ask(page)
    finish(page)
    result = page.inner_text("#results")
    for name, value, message in (
        ("max_tries", 1000, "Tries: Input should be less than or equal to 64."),
        ("gen_length", 99999, "maximum context length"),
        ("block_steps", 99999, "Steps in a block may be at most"),
        ("count_logit_bias", "0,x,1", "Bias for 0,1,2 remasks: Input should be a valid number"),
    ):
        choose(page, **{name: value})
        page.click("summary")
        page.click("#run")
        expect(error_at(page, f"[name={name}]")).to_contain_text(message)
        expect(page.locator(f"[name={name}]")).to_be_focused()
        assert page.inner_text("#results") == result
        choose(page, **{name: ""})
        expect(page.locator("#error, [aria-invalid]").filter(visible=True)).to_have_count(0)
    ask(page, QUESTION * 500)
    expect(error_at(page, "#prompt")).to_contain_text("maximum context length")
    expect(page.locator("#prompt")).to_have_value(QUESTION * 500)


def test_markup_stays_text_and_a_phone_needs_no_sideways_scrolling(page):
    """The demo cannot write markup, so it is put into the real stream on its way."""
    markup = "<img/src=x/onerror=alert(1)>" + "w" * 80

    def alter(route):
        stream = route.fetch().text()
        for field in ("token", "previous_token", "content"):
            stream = stream.replace(f'"{field}":"', f'"{field}":{json.dumps(markup)[:-1]}')
        route.fulfill(body=stream)

    page.route("**/chat/completions", alter)
    page.set_viewport_size({"width": 320, "height": 640})
    ask(page, gen_length=16, count_logit_bias="0,50,0")
    finish(page)
    page.locator(".remasks button").first.click()
    for part in (".canvas", ".answer", ".remasks", "tbody"):
        expect(page.locator(f"{CRITIC} {part}")).to_contain_text(markup)
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_the_page_follows_a_server_that_comes_back_with_another_model(locked, tmp_path):
    page = locked
    with Server(tmp_path, "--critic_ckpt_path", "") as plain:
        visit(page, plain)
        page.fill("#prompt", "My own words")
        page.get_by_role("button", name=EXAMPLES["demo"][0]["name"]).click()
        expect(page.locator("#verdict")).to_contain_text("no critic")
        expect(page.locator(".pane")).to_have_count(1)
        expect(page.locator("#unlock")).to_be_hidden()
        choose(page, gen_length=3000, block_steps=32, remask_method="low_confidence")
        page.click("#run")
        expect(page.locator(".figures").first).to_contain_text("so far")
        plain.process.kill()
    expect(page.locator("#error")).to_contain_text("cannot be reached")
    with Server(tmp_path / "next", *tiny_flags(tmp_path), "--port", plain.port):
        expect(page.locator("#model")).to_contain_text("LLaDA")
    expect(page.locator("#error, #results").filter(visible=True)).to_have_count(0)
    expect(page.locator("#prompt")).to_have_value(EXAMPLES["demo"][0]["prompt"])
    page.get_by_role("button", name="Back to my prompt").click()
    expect(page.locator("#prompt")).to_have_value("My own words")
