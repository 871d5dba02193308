"""The playground draws bans and gate scores, and follows a critic's stored settings. See .ci/checks/playground.sh."""

import pytest

from tests.api.harness import Server
from tests.playground.browser import ACTOR, CRITIC, ask, choose, expect, finish, visit
from tests.playground.gated import STORED, canvases, gated_flags, goes_back_to_an_earlier_try

GATED = "[data-method=no-remasking]"
ALONE = {"remask_method": "actor_only", "unmask_policy": "confidence", "confidence_threshold": 0.85, "max_tries": 1}
CELLS = """(all) => all.map((each) => ({
    text: each.textContent, title: each.title, kinds: [...each.classList], banned: each.dataset.banned}))"""


@pytest.fixture(scope="module")
def gated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gated")
    with Server(folder, *gated_flags(folder), "--gen_length", 8) as server:
        yield server


def run(page, server, seed, **settings):
    """Return the stats rows of the page's run."""
    ask(page, seed=seed, **settings)
    finish(page)
    return server.rows(seed=seed)


def test_every_pass_of_a_backtracking_run_forwards_and_backwards(locked, gated):
    page, fields = locked, {"temperature": 1, "max_tries": 8}
    choices = gated.chat(**fields, n=16, seed=1, trace=True, logprobs=True)["choices"]
    choice = next(
        each
        for each in choices
        if goes_back_to_an_earlier_try(each["acdir"]["trace"]) and 0 < each["acdir"]["kept_try"] < 7
    )
    row, trace = choice["acdir"], choice["acdir"]["trace"]
    visit(page, gated)
    run(page, gated, row["seed"], **fields)
    assert page.text_content(f"{GATED} .canvas") == "".join(each["token"] for each in choice["logprobs"]["content"])
    expect(page.locator(f"{GATED} .pass-title")).to_contain_text(f"Try {row['kept_try'] + 1} was returned")

    frames = list(zip(trace, [{}, *trace], canvases(trace), strict=False))
    for step, previous, tokens in (*frames, *reversed(frames)):
        page.fill("#scrubber", str(step["pass"] + 1))
        cells = page.locator(f"{GATED} .canvas .token").evaluate_all(CELLS)
        events = page.text_content(f"{GATED} tbody")
        marked = {
            kind: [at for at, cell in enumerate(cells) if kind in cell["kinds"]]
            for kind in ("blamed", "undone", "restored")
        }
        assert {at: cell["text"] for at, cell in enumerate(cells) if "mask" not in cell["kinds"]} == tokens
        assert marked["restored"] == [each["position"] for each in step["commits"] if "restored_from_pass" in each]
        assert sorted(marked["blamed"] + marked["undone"]) == step.get("reopened", [])
        if banned := step.get("banned"):
            is_own = banned["try"] == step["try"]
            assert marked["blamed"] == [banned["position"]] * is_own
            assert f"at position {banned['position']}" in events and ("of the earlier try" in events) != is_own
        if banned := previous.get("banned"):
            assert cells[banned["position"]]["banned"].endswith(banned["token"].strip() or "␣")
            assert f"keeps what try {banned['try'] + 1} had" in events and f"replace{banned['position']}" in events
        for commit in (each for each in step["commits"] if "score" in each and "restored_from_pass" not in each):
            assert f"gate score {commit['score']:.3f}" in cells[commit["position"]]["title"]
            assert f"gate {commit['score']:.3f}" in events
    assert any("score" in commit for step in trace for commit in step["commits"])

    buttons = page.locator(f"{GATED} .bans button")
    expect(buttons).to_have_count(7)
    buttons.first.press("End")
    page.keyboard.press("Enter")
    expect(page.locator(f"{GATED} .pass-title")).to_have_text("This pass, in try 8")
    expect(page.locator(f"{ACTOR} .bans")).to_be_hidden()


def test_the_critics_pane_gets_the_stored_settings_and_the_actors_none(locked, gated):
    page = locked
    visit(page, gated)
    expect(page.locator("[name=max_tries]")).to_have_attribute("placeholder", "6")
    first, second = run(page, gated, 101)
    assert STORED.items() <= first.items() and first["tries"] == 6 and ALONE.items() <= second.items()
    assert page.locator(".pane h2").all_text_contents() == ["With the critic", "Actor only"]
    expect(page.locator(f"{GATED} .decoding")).to_have_text("critic order at 0.7 · up to 6 tries, by backtrack")

    changed = {"confidence_threshold": 0.4, "retry": "restart", "max_tries": 2}
    first, second = run(page, gated, 102, **changed, remask_method="count_set")
    assert (STORED | changed | {"remask_method": "count_set"}).items() <= first.items()
    assert ALONE.items() <= second.items()
    expect(page.locator(f"{CRITIC} .bans")).to_be_hidden()

    choose(page, confidence_threshold="", max_tries="", remask_method="random")
    expect(page.locator("[name=unmask_policy]")).to_have_value("confidence")
    expect(page.locator("[name=retry]")).to_be_disabled()
    first, _ = run(page, gated, 103)
    assert (ALONE | {"remask_method": "random"}).items() <= first.items()

    [only] = run(page, gated, 104, remask_method="actor_only")
    assert ALONE.items() <= only.items()
    expect(page.locator("option[value=critic]")).to_have_count(0)

    run(page, gated, 105, remask_method="no-remasking", unmask_policy="entropy", max_tries=1)
    assert page.locator(".pane h2").all_text_contents() == ["Actor only", "Actor only"]


def test_the_actor_is_alone_even_if_the_servers_flags_ask_for_the_gate(locked, tmp_path):
    page, flags = locked, ["--unmask_policy", "critic", "--confidence_threshold", 0.3, "--max_tries", 2]
    with Server(tmp_path, *gated_flags(tmp_path), *flags, "--gen_length", 4) as server:
        visit(page, server)
        first, second = run(page, server, 1)
        [only] = run(page, server, 2, remask_method="actor_only")
    assert (first["unmask_policy"], first["confidence_threshold"], first["tries"]) == ("critic", 0.3, 2)
    assert ALONE.items() <= second.items() and (only["unmask_policy"], only["max_tries"]) == ("confidence", 1)


def test_a_server_without_a_gate_or_a_judge_offers_neither(locked, family_server):
    visit(locked, family_server("llada"))
    expect(locked.locator("option[value=critic], option[value=no-remasking]")).to_have_count(0)
    expect(locked.locator("[name=retry] + small")).to_contain_text("no critic that judges")
