"""Headless Chromium, for the tests that .ci/checks/playground.sh runs."""

import json

import pytest

from acdir_server.api.playground import EXAMPLES
from tests.api.harness import QUESTION

playwright = pytest.importorskip("playwright.sync_api", reason=".ci/checks/playground.sh runs it")
expect = playwright.expect
expect.set_options(timeout=60_000)

QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
]
CRITIC, ACTOR = "[data-method=count_set]", "[data-method=actor_only]"
PHONE = {"width": 390, "height": 664}
RESCUE = next(example for example in EXAMPLES["demo"] if example.get("outcome") == "rescued")


def visit(page, server):
    page.goto(server.url)
    page.wait_for_selector("#prompt:focus")


def add_to_requests(page, **fields):
    """Give the page's chat requests fields that its form lacks."""

    def extend(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | fields))

    page.route("**/chat/completions", extend)


def choose(page, **settings):
    page.locator("details").evaluate("details => details.open = true")
    for name, value in settings.items():
        field = page.locator(f"[name={name}]")
        if isinstance(value, bool):
            field.set_checked(value)
        elif field.evaluate("field => field.tagName") == "SELECT":
            field.select_option(value)
        else:
            field.fill(str(value))


def ask(page, prompt=QUESTION, **settings):
    choose(page, **settings)
    page.fill("#prompt", prompt)
    page.click("#run")


def error_at(page, field):
    """The error message, if it stands right under this field and the field is marked."""
    return page.locator(f"{field}[aria-invalid=true] + #error")


def finish(page):
    expect(page.locator("#verdict")).not_to_be_empty()
    page.press("#scrubber", "End")
