"""The model `acdir` for lm-eval. `acdir-lm-eval` is lm-eval's own command, with this model registered."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import lm_eval.models  # noqa: F401  # lm-eval registers its own models only while its registry is empty.
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from tqdm import tqdm

from acdir_server.errors import GenerationError, UsageError
from acdir_server.harnesses.remote import Messages, RemoteModel

T = TypeVar("T")
_LOCAL_ARGUMENTS = ("batch_size", "max_batch_size", "device")  # lm-eval passes these to every model.
_RENAMED = {"until": "stop", "max_gen_toks": "max_tokens"}


@register_model("acdir")
class ACDiRLM(LM):
    def __init__(
        self,
        base_url: str | None = None,
        api_key: str | None = None,
        num_concurrent: int = 64,
        samples: int = 128,
        cfg_scale: float | None = None,
        scoring_seed: int = 1234,
        is_greedy: bool | None = None,
        max_gen_toks: int = 256,
        **fields: Any,
    ) -> None:
        """Connect. `fields` go into every generation request. `mc_num` and `cfg` are the official script's names."""
        super().__init__()
        samples, cfg_scale = fields.pop("mc_num", samples), fields.pop("cfg", cfg_scale)
        self._model = RemoteModel(base_url, api_key, num_concurrent)
        self._scoring = {"samples": samples, "cfg_scale": cfg_scale, "seed": scoring_seed}
        self._is_greedy = is_greedy
        self._max_tokens = max_gen_toks
        self._fields = {name: value for name, value in fields.items() if name not in _LOCAL_ARGUMENTS}
        if cfg_scale is not None:
            self._fields["cfg_scale"] = cfg_scale

    @property
    def tokenizer_name(self) -> str:
        """Return a hash of how the server renders chats. lm-eval's --cache_requests keeps rendered prompts under it."""
        sample = self._model.render([{"role": role, "content": "a"} for role in ("user", "assistant", "user")])
        described = json.dumps([self._model.tokenizer_info(), sample], sort_keys=True)
        return f"acdir-{hashlib.sha256(described.encode()).hexdigest()[:16]}"

    def get_model_info(self) -> dict[str, Any]:
        """Return what lm-eval adds to the `config` of its results."""
        return {"served_model": self._model.card["id"], "cut_prompts": self._model.cut_prompts}

    def apply_chat_template(self, chat_history: Messages, add_generation_prompt: bool = True) -> str:
        return self._model.render(chat_history)

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        """Score requests. `is_greedy` costs a pass a token, so by default only optionless tasks (LAMBADA) get it."""
        options = Counter((each.task_name, each.doc_id) for each in requests)
        groups: dict[bool, list[Instance]] = {}
        for each in requests:
            is_alone = options[each.task_name, each.doc_id] == 1
            groups.setdefault(is_alone if self._is_greedy is None else self._is_greedy, []).append(each)
        found: dict[int, tuple[float, bool]] = {}
        for is_greedy, group in groups.items():
            entries = self._model.score([each.args for each in group], **self._scoring, is_greedy=is_greedy)
            results = ((entry["loglikelihood"], bool(entry["is_greedy"])) for entry in entries)
            found.update(zip(map(id, group), self._collect("loglikelihood", group, results), strict=True))
        return [found[id(each)] for each in requests]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        raise UsageError("A diffusion model has no perplexity of a whole document. Leave out the perplexity tasks.")

    def generate_until(self, requests: list[Instance]) -> list[str]:
        texts = self._model.generate([(each.args[0], self._request_fields(each.args[1])) for each in requests])
        return self._collect("generate_until", requests, texts)

    def _request_fields(self, task_settings: dict[str, Any]) -> dict[str, Any]:
        own = {_RENAMED.get(name, name): value for name, value in task_settings.items()}
        if own.pop("do_sample", None) is False:
            own["temperature"] = 0
        if "max_new_tokens" in own:  # In a task this is a limit, as in transformers, not Dream's canvas.
            own["max_tokens"] = own.pop("max_new_tokens")
        return {"max_tokens": self._max_tokens, **own, **self._fields}

    def _collect(self, method: str, requests: Sequence[Instance], results: Iterable[T]) -> list[T]:
        """Return the results, caching each as it arrives, so that an interrupted --use_cache run can resume."""
        collected = []
        for request, result in zip(requests, tqdm(results, method, len(requests)), strict=True):
            self.cache_hook.add_partial(method, request.args, result)
            collected.append(result)
        return collected


def main() -> None:
    try:
        cli_evaluate()
    except (UsageError, GenerationError) as error:
        raise SystemExit(f"acdir-lm-eval: {error}") from error
