"""Beginning a canvas's next step on the device, as on a GPU, changes no answer."""

from acdir_server import Engine
from acdir_server.engine.model_runner.lookahead import Guess
from acdir_server.planner import Raw
from tests.golden.gemma import CANVAS


def test_guesses_miss_only_where_a_canvas_converges(gemma, engine, monkeypatch):
    outcomes, check = [], Guess.builder_of
    monkeypatch.setattr(Guess, "builder_of", lambda *given: outcomes.append(check(*given)) or outcomes[-1])
    request = {"gen_length": 3 * CANVAS, "max_denoising_steps": 5, "entropy_bound": 9, "ignore_eos": True, "seed": 1}
    converging = {"stability_threshold": 0, "confidence_threshold": 1, "t_max": 0.2, "t_min": 0}
    with Engine(gemma, device="cpu") as ahead:
        ahead.engine_thread.core.runner.looks_ahead = True
        for extra, misses in (({"stability_threshold": 5}, False), (converging, True)):
            got, expected = (each.generate(Raw(list(range(9, 40))), **request | extra) for each in (ahead, engine))
            assert got.canvas_ids == expected.canvas_ids
            assert len(outcomes) >= 12 and (None in outcomes) == misses
