"""The playground draws tries, scores and edits, and offers what the family has. .ci/checks/playground.sh runs this."""

import json
import math

from tests.api.harness import Server, tiny_flags
from tests.backends.named_adapters import write_lora
from tests.playground.browser import ACTOR, CRITIC, RESCUE, ask, expect, finish, visit


def test_tries_and_scores(locked, tmp_path):
    page, fields = locked, {"gen_length": 8, "max_tries": 4, "trace_scores": True, "count_logit_bias": "0,50,0"}
    with Server(tmp_path, *tiny_flags(tmp_path, answer_layers=1)) as server:
        choices = server.chat(**fields, n=8, seed=1, logprobs=True)["choices"]
        choice = next(each for each in choices if each["acdir"]["kept_try"] < 3 and each["finish_reason"] == "length")
        visit(page, server)
        ask(page, **fields, seed=choice["acdir"]["seed"])
        finish(page)
    row = choice["acdir"]
    labels = page.locator(f"{CRITIC} .tries button").all_text_contents()
    assert len(labels) == 4 and labels[row["kept_try"]].endswith(f"{100 * row['answer_score']:.1f}%, returned")
    assert page.text_content(f"{CRITIC} .canvas") == "".join(each["token"] for each in choice["logprobs"]["content"])
    expect(page.locator(f"{CRITIC} .answer-title")).to_contain_text("likely right")
    expect(page.locator(f"{ACTOR} .tries")).to_be_hidden()
    expect(page.locator(f"{CRITIC} [aria-current=true]")).to_contain_text("returned")
    assert row["remask_count"]
    for index in range(4):
        steps = [step for step in row["trace"] if step["try"] == index]
        tokens = {each["position"]: each["token"] for step in steps for each in step["commits"]}
        page.locator(f"{CRITIC} .tries button").nth(index).click()
        titles = page.locator(f"{CRITIC} .canvas .token").evaluate_all("(all) => all.map((each) => each.title)")
        assert [json.loads(titles[at].rpartition(": position")[0]) for at in tokens] == list(tokens.values())
        fate = "returned" if index == row["kept_try"] else "discarded"
        expect(page.locator(f"{CRITIC} .remasks h3")).to_contain_text(f"try {index + 1}, which was {fate}")
        listed = [each.split(":")[0] for each in page.locator(f"{CRITIC} .remasks button").all_text_contents()]
        assert listed == [f"Pass {step['pass'] + 1}" for step in steps for _ in step["remasks"]]
    page.locator(f"{CRITIC} .tries button").first.click()
    judged = next(step for step in row["trace"] if "answer_score" in step)
    first_token = page.locator(f"{CRITIC} .canvas .token").first
    assert f"score {judged['answer_token_scores'][0]:.2f}" in first_token.get_attribute("title")
    page.press("#scrubber", "ArrowRight")
    expect(page.locator(f"{CRITIC} .pass-title")).to_have_text("This pass, in try 2")
    assert page.locator(f"{CRITIC} .mask").count() >= len(judged["reopened"]) - 2


def test_only_doubted_tokens_are_marked(page, server):
    is_doubted = {
        "count_set": lambda score: 1 / (1 + math.exp(-score)) >= 0.1,
        "low_confidence": lambda score: math.exp(-score) < 0.5,
        "random": lambda score: False,
    }
    for method, doubts in is_doubted.items():
        fields = {"remask_method": method, "trace_scores": True, "block_steps": 4, "seed": 1}
        ask(page, RESCUE["prompt"], **fields)
        finish(page)
        trace = server.choice(RESCUE["prompt"], **fields)["acdir"]["trace"]
        seen = set()
        for step in (step for step in trace if step["scores"]):
            page.fill("#scrubber", str(step["pass"] + 1))
            marked = page.locator(f"[data-method={method}] .canvas .token").evaluate_all(
                "(all) => all.map((each) => each.classList.contains('scored'))"
            )
            expected = [doubts(each["score"]) for each in step["scores"]]
            assert [marked[each["position"]] for each in step["scores"]] == expected
            seen.update(expected)
        assert seen == {False, method != "random"}


def test_llada2_offers_no_fast_mode_and_shows_its_edits(locked, family_server):
    page, server, fields = locked, family_server("llada2"), {"gen_length": 24, "edit_threshold": 0, "seed": 1}
    visit(page, server)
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


def test_the_address_chooses_an_adapter_and_a_critic(locked, checkpoint, tmp_path):
    flags = ["--ckpt_path", checkpoint, "--critic_ckpt_path", "", "--critics", f"c={checkpoint / 'critic'}"]
    with Server(tmp_path, *flags, "--lora_modules", f"a={write_lora(checkpoint, tmp_path / 'a', 1)}") as server:
        locked.goto(f"{server.url}/?model=a&critic=c")
        locked.wait_for_selector("#prompt:focus")
        ask(locked, gen_length=8)
        finish(locked)
        assert server.rows(model="a", critic="c", remask_method="count_set")
        assert server.rows(model="a", remask_method="actor_only")
