"""Plug-ins over HTTP. A request selects among those that the operator has loaded, and can never load one."""

import pytest

from tests.api.harness import CHAT, LOGLIKELIHOOD, ROOT, Server, chat_body, error_of
from tests.api.own_plugins import assert_plugins_work, write_plugins


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    (folder / "unloaded.py").write_text("open(__file__ + '.ran', 'w').close()\npolicy = build = None\n")
    with Server(folder, *write_plugins(folder), cwd=folder, env={"PYTHONPATH": ROOT}) as running:
        yield running


@pytest.mark.slow
def test_a_rule_and_a_policy_work_and_the_playground_offers_them(server):
    assert_plugins_work(server.choice)
    about = server.http.get("/playground/about").json()
    assert "my_rule" in about["remask_methods"] and "backwards" in about["unmask_policies"]


@pytest.mark.slow
def test_a_failed_sampler_is_a_server_error_with_the_cause(server):
    failed = server.post(CHAT, chat_body(algorithm="at_once", gen_length=8, ignore_eos=True))
    assert failed.status_code == 500 and "returned with a mask at position 4" in failed.json()["error"]["message"]


@pytest.mark.parametrize(("options", "said"), [({"below": 3}, "less than or equal to 2"), ({"above": 1}, "Use below")])
@pytest.mark.slow
def test_the_plugin_validates_its_options(server, options, said):
    error = error_of(server.post(CHAT, chat_body(remask_method="my_rule", plugin_options=options)))
    assert error["param"] == "plugin_options" and said in error["message"]


@pytest.mark.parametrize("name", ["unloaded", "unloaded.py", "./unloaded.py", "..unloaded"])
@pytest.mark.slow
def test_a_request_cannot_load_a_file_that_lies_beside_the_loaded_ones(server, name):
    for fields in ({"remask_method": name}, {"unmask_policy": name}, {"plugins": [name]}, {"plugins": name}):
        assert error_of(server.post(CHAT, chat_body(**fields)))["param"] in fields
    assert error_of(server.post(LOGLIKELIHOOD, {"items": [], "plugins": [name]}))["param"] == "plugins"
    assert not (server.folder / "unloaded.py.ran").exists()
