"""The end tokens of generation_config.json."""

import json
import shutil

import pytest

from acdir_server import Engine
from acdir_server.config.engine_config import EngineConfig
from acdir_server.errors import UsageError
from acdir_server.options import EngineOptions
from tests.tiny import EOS, EOT


def listing(source, tmp_path, ids):
    folder = shutil.copytree(source, tmp_path / "copy")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids}))
    return folder


@pytest.mark.parametrize(
    ("family", "ids"), [("llada", 65), ("dream", [EOS, 65]), ("sdar", [65]), ("llada2", [1, 2, 3, 4, 5, 65])]
)
def test_an_end_token_that_only_the_generation_config_lists_ends_a_reply(family_checkpoint, tmp_path, family, ids):
    request = {"gen_length": 8, "logit_bias": {65: 100}}
    with Engine(listing(family_checkpoint(family), tmp_path, ids), device="cpu") as engine:
        ended, ignored = (engine.generate("hi", **request, ignore_eos=ignore) for ignore in (False, True))
    assert (ended.text, ended.finish_reason) == ("", "stop")
    assert ignored.token_ids == [65] * 8


@pytest.mark.parametrize(
    ("ids", "options", "ends"),
    [(None, {}, (EOS, EOT)), ([65, 10**6, -1], {}, (EOS, EOT, 65)), ([65], {"eos_id": 7}, (7, EOT))],
)
def test_the_listed_ids_join_the_others_unless_the_flag_names_one(checkpoint, tmp_path, ids, options, ends):
    assert EngineConfig(EngineOptions(ckpt_path=listing(checkpoint, tmp_path, ids), **options)).special.ends == ends


@pytest.mark.parametrize("ids", ["</s>", [1, None], True, 1.5])
def test_a_value_that_is_no_id_is_named(checkpoint, tmp_path, ids):
    with pytest.raises(UsageError, match=r"generation_config\.json: eos_token_id"):
        EngineConfig(EngineOptions(ckpt_path=listing(checkpoint, tmp_path, ids)))
