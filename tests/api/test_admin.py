"""The routes of `--enable_admin` for weights and sleep."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.api.harness import CHAT, COMPLETIONS, JUDGE, UPDATE, Server, chat_body, error_of, wait_for
from tests.weights import write_retrained

ROUTES = [("POST", UPDATE), ("POST", "/sleep"), ("POST", "/wake_up"), ("GET", "/is_sleeping")]
ENDLESS = {"prompt": "a", "n": 16, "gen_length": 400, "block_length": 400, "ignore_eos": True, "stream": True}
_RULE = """
from acdir_server.decoding.remask import Rule, certain_verdict

class Newest(Rule):
    def judge(self, window):
        return certain_verdict(-window.visible.age.float(), 0)

def build(critic):
    return Newest()
"""


@pytest.fixture(scope="module")
def admin(checkpoint, tmp_path_factory):
    """It has no critic, and a plug-in that judges no answers."""
    folder = tmp_path_factory.mktemp("admin")
    (folder / "newest.py").write_text(_RULE)
    flags = ["--enable_admin", "--api_key", "k", "--plugins", folder / "newest.py"]
    with Server(folder, checkpoint, *flags, key="k") as running:
        yield running


def sampled(server):
    choice = server.choice("hi", max_tokens=6, ignore_eos=True)
    return choice["acdir"]["actor_hash"], choice["acdir"]["output_sha256"]


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_the_routes_are_off_by_default(tiny_server, method, path):
    error_of(tiny_server.http.request(method, path), 404)


@pytest.mark.slow
class TestAdmin:
    def test_the_routes_need_the_key_and_are_described(self, admin):
        for method, path in ROUTES:
            error_of(admin.http.request(method, path, headers={"authorization": "Bearer wrong"}), 401)
        assert admin.http.get("/openapi.json").json()["paths"].keys() >= {path for _, path in ROUTES}

    def test_rows_name_the_weights_that_answered(self, admin, checkpoint, tmp_path):
        old, folder = sampled(admin), write_retrained(checkpoint, tmp_path / "step 2")
        reply = admin.ask(UPDATE, {"model_path": str(folder)})
        new = sampled(admin)
        assert reply["success"] and reply["actor_hash"] == new[0] != old[0] and new[1] != old[1]
        assert admin.rows(actor_hash=new[0])[0]["actor"] == str(folder)
        assert admin.http.get("/playground/about").json()["checkpoint"] == str(folder)
        assert admin.choice("hi", max_tokens=1, ckpt_path=str(folder))["acdir"]["actor_hash"] == new[0]
        assert str(folder) in error_of(admin.post(CHAT, chat_body(max_tokens=1, ckpt_path=str(checkpoint))))["message"]
        for body in ({"model_path": str(tmp_path)}, {"model_path": 3}, {}, {"model_path": "~nobody_here/\ud800"}):
            assert error_of(admin.post(UPDATE, body))["param"] == "model_path"
        assert error_of(admin.post(UPDATE, {"model_path": str(checkpoint), "keep": 1}))["param"] == "keep"
        assert sampled(admin) == new
        admin.ask(UPDATE, {"model_path": str(checkpoint)})
        assert sampled(admin) == old

    def test_sglangs_fields_are_taken_only_at_the_values_that_an_update_honours(self, admin, checkpoint, tmp_path):
        old, body = sampled(admin), {"model_path": str(write_retrained(checkpoint, tmp_path / "new"))}
        switches = ("abort_all_requests", "is_async", "keep_pause", "torch_empty_cache", "recapture_cuda_graph")
        others = {"load_format": "pt", "flush_cache": False, "weight_version": "2", "token_step": 3}
        for name, value in (dict.fromkeys(switches, True) | others).items():
            error = error_of(admin.post(UPDATE, body | {name: value}))
            assert (error["param"], error["code"]) == (name, "unsupported_parameter")
        assert sampled(admin) == old
        usual = {"load_format": "auto", "flush_cache": True, "weight_version": None, "token_step": 0}
        reply = admin.ask(UPDATE, body | dict.fromkeys(switches, False) | usual)
        assert reply["actor_hash"] == sampled(admin)[0] != old[0]
        admin.ask(UPDATE, {"model_path": str(checkpoint)})

    def test_sleep_waits_for_accepted_requests_and_refuses_later_ones(self, admin, checkpoint):
        usual, short = sampled(admin), chat_body(max_tokens=1, stream=True)
        with ThreadPoolExecutor() as pool:
            with admin.http.stream("POST", COMPLETIONS, json=ENDLESS):
                wait_for(lambda: admin.health()["running"])
                sleeping = pool.submit(admin.http.post, "/sleep?level=2")
                wait_for(lambda: admin.post(CHAT, short).status_code == 503)
                assert not sleeping.done() and admin.http.get("/is_sleeping").json() == {"is_sleeping": False}
            assert sleeping.result().json() == {"is_sleeping": True}
        assert error_of(admin.post(CHAT, short), 503)["code"] == "engine_asleep" and admin.health()["status"] == "ok"
        assert "asleep" in error_of(admin.post(UPDATE, {"model_path": str(checkpoint)}))["message"]
        assert admin.http.post("/wake_up?tags=weights").json() == {"is_sleeping": True}
        assert admin.http.post("/wake_up?tags=weights&tags=kv_cache").json() == {"is_sleeping": False}
        assert sampled(admin) == usual

    def test_waking_never_undoes_an_update_that_comes_meanwhile(self, admin, checkpoint, tmp_path):
        folder = write_retrained(checkpoint, tmp_path / "new")
        for _ in range(5):
            admin.http.post("/sleep?level=2")
            with ThreadPoolExecutor() as pool:
                waking = pool.submit(admin.http.post, "/wake_up")
                while (update := admin.post(UPDATE, {"model_path": str(folder)})).status_code == 400:
                    assert "asleep" in update.text
            assert waking.result().json() == {"is_sleeping": False} and sampled(admin)[0] == update.json()["actor_hash"]
            admin.ask(UPDATE, {"model_path": str(checkpoint)})

    @pytest.mark.parametrize("path", ["/sleep?level=3", "/sleep?level=x", "/sleep?mode=abort", "/wake_up?tags=all"])
    def test_bad_parameters_change_nothing(self, admin, path):
        assert error_of(admin.http.post(path))["param"] in ("level", "tags")
        assert error_of(admin.post("/sleep", {"level": 2}))["param"] == "level"
        assert admin.http.get("/is_sleeping").json() == {"is_sleeping": False}

    def test_a_plugin_that_cannot_judge_is_a_400(self, admin):
        for path, fields in ((JUDGE, {"answers": ["4"]}), (CHAT, {"max_tries": 2}), (CHAT, {"best_of": 2})):
            error = error_of(admin.post(path, chat_body(remask_method="newest", **fields)))
            assert "need a critic that judges whole answers" in error["message"]
