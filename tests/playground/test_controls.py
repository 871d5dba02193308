"""The playground's controls do what they seem to. .ci/checks/playground.sh runs this."""

from acdir_server.api.playground import EXAMPLES
from tests.api.harness import QUESTION, Server, tiny_flags, wait_for
from tests.playground.browser import ACTOR, CRITIC, RESCUE, ask, choose, expect, finish
from tests.playground.conftest import KEY

ENDLESS = {"gen_length": 3000, "block_steps": 32, "count_logit_bias": "0,50,0"}


def test_an_examples_claim_goes_with_the_default_settings_and_the_typed_prompt_comes_back(page):
    page.fill("#prompt", "My own words")
    for example in (EXAMPLES["demo"][0], RESCUE):
        page.get_by_role("button", name=example["name"]).click()
    expect(page.locator("#note")).to_contain_text(RESCUE["note"])
    choose(page, llada_fast_mode="dual_cache")
    expect(page.locator("#note")).to_have_text(f"The right answer is {RESCUE['answer']}.")
    page.get_by_role("button", name="Back to my prompt").click()
    expect(page.locator("#prompt")).to_have_value("My own words")
    expect(page.locator("#note")).to_be_hidden()


def test_choices_outlast_a_new_key_and_the_page_follows_a_restarted_server(locked, tmp_path):
    page = locked
    with Server(tmp_path / "first", "--preset", "fast") as first:
        page.goto(first.url)
        expect(page.locator("[name=unmask_policy]")).to_have_value("threshold")
        choose(page, llada_fast_mode="block_cache")
        expect(page.locator("[name=block_steps]")).to_be_disabled()
        expect(page.locator("[name=block_steps] + small")).to_contain_text("as many steps as it needs")
    flags = ["--preset", "original", "--remask_method", "actor_only", "--critic_ckpt_path", "", "--gen_length", 32]
    with Server(tmp_path / "second", *flags, "--port", first.port, "--api_key", KEY) as second:
        ask(page)
        page.wait_for_selector("#key:focus")
        page.keyboard.type(KEY + "\n")
        expect(page.locator("[name=temperature] + small")).to_contain_text("ignores a request's temperature")
        expect(page.locator("[name=temperature]")).to_be_disabled()
        expect(page.locator("option[value=count_set]")).to_have_count(0)
        ask(page)
        finish(page)
        [row] = second.rows()
    assert (row["llada_fast_mode"], row["unmask_policy"]) == ("block_cache", "confidence")
    expect(page.locator("#seed")).to_have_text(f"Seed {row['seed']}")


def test_only_stop_stops_a_run_and_its_answer_is_marked(page, server):
    choose(page, **ENDLESS, seed=909)
    page.fill("#prompt", QUESTION)
    page.dblclick("#run")
    expect(page.locator(f"{CRITIC} .figures")).to_contain_text("so far")
    page.press("[name=seed]", "Enter")
    passes = server.health()["passes"]
    wait_for(lambda: server.health()["passes"] > passes + 1)
    assert not server.rows(seed=909)
    page.click("#stop")
    expect(page.locator(f"{CRITIC} .answer-title")).to_have_text("Unfinished answer: stopped")
    assert len(wait_for(lambda: server.rows(seed=909))) == 1


def test_a_pane_says_that_it_has_ended_and_a_phone_scrolls_to_errors_and_remasks(page):
    page.set_viewport_size({"width": 360, "height": 420})
    ask(page, gen_length=10**6)
    expect(page.locator("#error")).to_be_in_viewport()
    ask(page, RESCUE["prompt"], gen_length=128, count_logit_bias="0,50,0")
    finish(page)
    expect(page.locator(f"{ACTOR} .pass-title")).to_contain_text("Ended after pass")
    expect(page.locator(f"{ACTOR} .fresh, {ACTOR} tbody tr")).to_have_count(0)
    expect(page.locator(f"{CRITIC} .pass-title")).to_have_text("This pass")
    page.locator(".remasks button").first.click()
    expect(page.locator(f"{CRITIC} .remasked")).to_be_in_viewport()


def test_a_pass_on_a_canvas_of_1024_touches_only_the_tokens_that_changed(locked, tmp_path):
    page = locked
    with Server(tmp_path, *tiny_flags(tmp_path), "--logits_eos_inf", "--confidence_eos_eot_inf") as server:
        page.goto(server.url)
        expect(page.locator("#prompt")).to_be_focused()
        ask(page, gen_length=1024, block_steps=4, remask_method="actor_only", llada_fast_mode="dual_cache")
        finish(page)
    expect(page.locator(".canvas .token")).to_have_count(1024)
    page.fill("#scrubber", "2")
    page.evaluate("""() => {
        window.touched = new Set();
        const watched = { subtree: true, childList: true, attributes: true, characterData: true };
        const note = (records) => records.forEach((each) => touched.add(each.target));
        new MutationObserver(note).observe(document.querySelector(".canvas"), watched);
    }""")
    page.press("#scrubber", "ArrowRight")
    assert page.evaluate("touched.size") == 16  # Eight tokens are new, and eight are no longer.
