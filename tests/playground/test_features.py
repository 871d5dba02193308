"""The playground draws tries, scores and edits, and offers what the family has. .ci/checks/playground.sh runs this."""

from tests.api.harness import Server, tiny_flags
from tests.playground.browser import ACTOR, CRITIC, ask, expect, finish


def test_tries_and_scores(locked, tmp_path):
    page, fields = locked, {"gen_length": 8, "max_tries": 4, "trace_scores": True}
    with Server(tmp_path, *tiny_flags(tmp_path, answer_layers=1)) as server:
        choices = server.chat(**fields, n=8, seed=1, logprobs=True)["choices"]
        choice = next(each for each in choices if each["acdir"]["kept_try"] < 3 and each["finish_reason"] == "length")
        page.goto(server.url)
        page.wait_for_selector("#prompt:focus")
        ask(page, **fields, seed=choice["acdir"]["seed"])
        finish(page)
    row = choice["acdir"]
    labels = page.locator(f"{CRITIC} .tries button").all_text_contents()
    assert len(labels) == 4 and labels[row["kept_try"]].endswith(f"{100 * row['answer_score']:.1f}%, returned")
    assert page.text_content(f"{CRITIC} .canvas") == "".join(each["token"] for each in choice["logprobs"]["content"])
    expect(page.locator(f"{CRITIC} .answer-title")).to_contain_text("likely right")
    expect(page.locator(f"{ACTOR} .tries")).to_be_hidden()
    page.locator(f"{CRITIC} .tries button").first.click()
    judged = next(step for step in row["trace"] if "answer_score" in step)
    first_token = page.locator(f"{CRITIC} .scored").first
    assert f"score {judged['answer_token_scores'][0]:.2f}" in first_token.get_attribute("title")
    page.press("#scrubber", "ArrowRight")
    expect(page.locator(f"{CRITIC} .pass-title")).to_have_text("This pass, in try 2")
    assert page.locator(f"{CRITIC} .mask").count() >= len(judged["reopened"]) - 2


def test_llada2_offers_no_fast_mode_and_shows_its_edits(locked, family_checkpoint, tmp_path):
    page, fields = locked, {"gen_length": 24, "edit_threshold": 0, "seed": 1}
    with Server(tmp_path, "--ckpt_path", family_checkpoint("llada2")) as server:
        page.goto(server.url)
        page.wait_for_selector("#prompt:focus")
        assert page.locator("[name=llada_fast_mode] option").all_text_contents() == ["full_window"]
        expect(page.locator("[name=max_tries]")).to_be_disabled()
        ask(page, "Hello", **fields)
        finish(page)
        row = server.choice("Hello", **fields, trace=True)["acdir"]
    expect(page.locator(".figures")).to_contain_text(f"{row['edit_count']} edits")
    expect(page.locator(".remasks button")).to_have_count(row["edit_count"])
    page.locator(".remasks button").first.click()
    edits = next(step["edits"] for step in row["trace"] if step["edits"])
    expect(page.locator(".canvas .edited")).to_have_count(len(edits))
    expect(page.locator("tbody")).to_contain_text("edit")
