"""A model for OpenCompass. A config names it as `"type": "acdir_server.harnesses.opencompass.ACDiR"`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from opencompass.models.base_api import BaseAPIModel

from acdir_server.client.left_cut import Pair
from acdir_server.errors import UsageError
from acdir_server.harnesses.remote import Messages, RemoteModel

Prompt = str | list[dict[str, str]]
_ROLES = {"HUMAN": "user", "BOT": "assistant", "SYSTEM": "system"}


class ACDiR(BaseAPIModel):
    """Sends prompts as chats if there is a `meta_template`, and otherwise as raw text, for a base model."""

    def __init__(
        self,
        path: str = "acdir",
        base_url: str | None = None,
        api_key: str | None = None,
        max_workers: int = 64,
        max_seq_len: int | None = None,
        meta_template: dict[str, Any] | None = None,
        extra_body: dict[str, Any] | None = None,
        samples: int = 128,
        cfg_scale: float | None = None,
        scoring_seed: int = 1234,
        answer_after: str | None = None,
    ) -> None:
        """Connect. `get_ppl` scores the text after the last `answer_after`, such as "Answer:"; "" scores all of it."""
        self._model = RemoteModel(base_url, api_key, max_workers)
        context = max_seq_len or self._model.card["max_model_len"]
        super().__init__(path, max_seq_len=context, meta_template=meta_template)
        self._fields = {"cfg_scale": cfg_scale, **(extra_body or {})}
        self._scoring = {"samples": samples, "cfg_scale": cfg_scale, "seed": scoring_seed}
        self._answer_after = answer_after

    def generate(
        self,
        inputs: Sequence[Prompt],
        max_out_len: int | None = None,
        stopping_criteria: Sequence[str] = (),
        min_out_len: int | None = None,
    ) -> list[str]:
        fields = {"max_tokens": max_out_len, "min_tokens": min_out_len, "stop": list(stopping_criteria), **self._fields}
        return list(self._model.generate([(self._prompt(each), fields) for each in inputs]))

    def get_token_len(self, prompt: str) -> int:
        return len(self._model.tokenize(prompt))

    def get_ppl(self, inputs: Sequence[Prompt], mask_length: Sequence[int] | None = None) -> np.ndarray:
        """Return the mean negative log-likelihood of each text's scored tokens."""
        lengths = [None] * len(inputs) if mask_length is None else mask_length
        pairs = [self._split(self._text(each), length) for each, length in zip(inputs, lengths, strict=True)]
        entries = self._model.score(pairs, **self._scoring)
        return np.array([-entry["loglikelihood"] / max(entry["tokens"], 1) for entry in entries])

    def get_loglikelihood(self, inputs: Sequence[Prompt], conts: Sequence[str]) -> np.ndarray:
        pairs = []
        for text, continuation in zip(map(self._text, inputs), conts, strict=True):
            context, found, rest = text.rpartition(continuation)
            if not found or rest.strip():
                raise UsageError(f"A prompt does not end in its `cont`, {continuation!r}. Correct the template.")
            pairs.append((context, continuation))
        return np.array([entry["loglikelihood"] for entry in self._model.score(pairs, **self._scoring)])

    def _split(self, text: str, context_tokens: int | None) -> Pair:
        if context_tokens is not None:
            ids = self._model.tokenize(text)
            return ids[:context_tokens], ids[context_tokens:]
        if self._answer_after is None:
            raise UsageError(
                "A *_ppl data set does not say where its answer begins, and the noise in the estimate of a whole text "
                'hides the answer. Give the model answer_after="Answer:", or what else precedes the answer in the '
                'template. To estimate whole texts, give answer_after="".'
            )
        if not self._answer_after:
            return "", text
        context, found, answer = text.rpartition(self._answer_after)
        if not found:
            raise UsageError(f"A prompt lacks answer_after, {self._answer_after!r}. Correct that or the template.")
        return context + found, answer

    def _text(self, given: Prompt) -> str:
        prompt = self._prompt(given)
        return prompt if isinstance(prompt, str) else self._model.render(prompt)

    def _prompt(self, given: Prompt) -> str | Messages:
        if isinstance(given, str):
            return [{"role": "user", "content": given}] if self.meta_template else given
        return [
            {"role": _ROLES.get(turn["role"], turn["role"]), "content": turn.get("prompt", turn.get("content", ""))}
            for turn in given
        ]
