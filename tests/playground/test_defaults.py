"""The playground names the model, and each default that it shows is used. .ci/checks/playground.sh runs this."""

import pytest

from tests.playground.browser import add_to_requests, ask, choose, expect, finish, visit

SHOWN = """(form) => Object.fromEntries([...form.querySelectorAll(":is(select, [type=number]):enabled")]
    .map((field) => [field.name, field.value || field.placeholder]))"""


@pytest.mark.parametrize("family", ["LLaDA", "Dream", "SDAR", "LLaDA2"])
def test_every_default_shown_is_the_one_used(locked, family_server, family):
    page, server = locked, family_server(family.lower())
    visit(page, server)
    expect(page.locator("#model")).to_contain_text(
        f"{server.http.get('/v1/models').json()['data'][0]['id']} · {family}"
    )
    add_to_requests(page, stop_token_ids=list(range(256)))  # Any byte ends the reply.
    modes = page.locator("[name=llada_fast_mode] option").all_text_contents()
    changes = [{"llada_fast_mode": mode} for mode in modes]
    changes += [{"unmask_policy": "threshold"}, {"unmask_policy": "confidence", "block_length": 8}]
    changes += [{"block_length": "", "gen_length": 20}, {"gen_length": ""}]
    for seed, change in enumerate(changes):
        # The last prompt leaves LLaDA less than its usual canvas.
        page.fill("#prompt", "Hello" if seed < len(changes) - 1 else "Hello " * 60)
        choose(page, **change, seed=seed, remask_method="actor_only")
        expect(page.locator("#settings")).to_have_attribute("aria-busy", "false")
        shown = page.locator("#settings").evaluate(SHOWN)
        page.click("#run")
        finish(page)
        row = server.rows(seed=seed)[-1]
        assert {"gen_length", "block_length", "temperature", "unmask_policy"} <= shown.keys()
        assert shown == {name: as_shown(row[name]) for name in shown}


def test_the_canvas_shown_is_the_one_that_the_traces_size_leaves(locked, family_server):
    page, server = locked, family_server("sdar")
    visit(page, server)
    add_to_requests(page, stop_token_ids=list(range(256)))
    ask(page, "Hello", remask_method="low_confidence", block_length=32, block_steps=32, trace_scores=True, seed=99)
    finish(page)
    length = server.rows(seed=99, remask_method="low_confidence")[0]["gen_length"]
    expect(page.locator("[name=gen_length]")).to_have_attribute("placeholder", str(length))
    assert length < 30_000


def test_diffusiongemma_is_offered_only_its_own_settings(locked, family_server):
    page, server = locked, family_server("gemma")
    visit(page, server)
    ask(page, "Hello", gen_length=20, entropy_bound=2, seed=7)
    finish(page)
    shown = page.locator("#settings").evaluate(SHOWN)
    assert shown.keys() == {"remask_method", "gen_length", "confidence_threshold", "entropy_bound", "seed"}
    assert shown == {name: as_shown(server.rows(seed=7)[-1][name]) for name in shown}
    expect(page.locator(".canvas .token")).to_have_count(32)


def as_shown(value):
    return "off" if value is None else value if isinstance(value, str) else f"{value:g}"
