"""A run's examples, objective and sizes. All are settled and checked before the weights load."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import torch

from acdir_server.config.engine_config import EngineConfig
from acdir_server.decoding.schedule import divide_up
from acdir_server.errors import UsageError
from acdir_server.metrics.datafile import Item, ask
from acdir_server.networks.families.llama import LlamaConfig
from acdir_server.networks.models.transformer import Transformer
from acdir_server.networks.transformer_config import TransformerConfig
from acdir_server.planner import Planner
from acdir_server.planner.settings_checks import MAX_CAUSAL_BLOCK
from acdir_server.settings import USUAL_BLOCK_LENGTH
from acdir_server.text.prompts import chat_prompt
from acdir_server.training.actor.diffusion import BlockObjective, CanvasObjective
from acdir_server.training.actor.drafter import DrafterObjective
from acdir_server.training.actor.examples import Examples
from acdir_server.training.problem_sets import reference_text
from acdir_server.training.problems import Problems
from acdir_server.training.recipes import ActorData, ActorRecipe

log = logging.getLogger(__name__)

_EPOCHS, _MOST_STEPS = 60, 3000
_DRAFTER_STEPS, _DRAFTER_GEN_LENGTH, _DRAFTER_BLOCK_LENGTH = 6000, 128, 16
_CPU_BATCH_DIVISOR = 16
_SMALL_WIDTH = 576  # Up to this width a model gets the whole learning rate. A wider one gets proportionally less.


@dataclass(frozen=True)
class Usual:
    batch_size: int
    learning_rate: float
    lora_rank: int


_USUAL = {"diffusion": Usual(128, 2e-3, 32), "drafter": Usual(64, 1e-3, 128)}


class Plan:
    """A drafter's examples are still only prompts."""

    objective: CanvasObjective | BlockObjective | DrafterObjective

    def __init__(self, config: EngineConfig, data: ActorData, recipe: ActorRecipe, device: torch.device) -> None:
        self.config, self.family, self._planner = config, _trainable_family(config, recipe), Planner(config)
        usual, self.drafts = _USUAL[recipe.objective], recipe.objective == "drafter"
        self.converts = config.card.is_only_autoregressive and not self.drafts
        self.batch_size = recipe.batch_size or usual.batch_size // (1 if device.type == "cuda" else _CPU_BATCH_DIVISOR)
        self.learning_rate = recipe.learning_rate or usual.learning_rate * min(_SMALL_WIDTH / config.card.width, 1)
        self.lora_rank = recipe.lora_rank or usual.lora_rank
        self.mask = _mask_id(config, recipe.mask_id, self.drafts)
        longest_block = min(MAX_CAUSAL_BLOCK, config.context)
        if config.card.block_causal and not self.converts and (recipe.block_length or 0) > longest_block:
            raise UsageError(f"This model is served in blocks of at most {longest_block}. Lower --block_length.")

        skips_answers = self.drafts and data.data not in (None, "demo")
        unnamed = {"validation_size": 2 * self.batch_size, "answer_field": "none" if skips_answers else None}
        unnamed = {name: value for name, value in unnamed.items() if name not in data.model_fields_set}
        problems = Problems(data.model_copy(update=unnamed), self._planner)
        if self.drafts:
            self._plan_drafter(problems, recipe)
        else:
            self._plan_diffusion(problems, recipe)

    @property
    def longest(self) -> int:
        return int(max(self.training.lengths.max(), self.validation.lengths.max()))

    def _plan_drafter(self, problems: Problems, recipe: ActorRecipe) -> None:
        card, tokenizer = self.config.card, self.config.tokenizer
        gen_length = recipe.gen_length or _DRAFTER_GEN_LENGTH
        if gen_length < 2:
            raise UsageError("A reply of one token has nothing to draft. Raise --gen_length.")
        own_length = card.defaults["block_length"] if card.seeded_blocks else _DRAFTER_BLOCK_LENGTH
        shift = 0 if card.seeded_blocks else card.logit_shift
        self.objective = DrafterObjective(self.mask, gen_length, recipe.block_length or own_length, shift)
        self.steps = recipe.steps or _DRAFTER_STEPS
        items = problems.one_epoch()
        self.training, kept = self._usable(Examples.of(self._prompts(items)), "training")
        self.validation = self._usable(Examples.of(self._prompts(problems.validation)), "validation")[0]
        self.question_lengths = torch.tensor([len(tokenizer.encode_plain(item.question)) for item in items])[kept]
        # What the chat template puts after a question is the common ending of any two prompts.
        backwards = zip(*map(reversed, self._prompts([Item("", ask(text), []) for text in "ab"])), strict=False)
        self.closing = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], backwards)][::-1]

    def _plan_diffusion(self, problems: Problems, recipe: ActorRecipe) -> None:
        config, card, special = self.config, self.config.card, self.config.special
        if unanswered := problems.unanswered():
            raise UsageError(
                f"The problem {unanswered[0].id!r} has no answer, and --objective diffusion learns from answers. Add "
                "them, or name their field with --answer_field."
            )
        if not special.ends:
            raise UsageError("The model names no end token. Add eos_token_id to its config.json.")
        eos, is_chat = special.ends[0], self._planner.defaults.use_chat_template
        end = special.eot if is_chat and special.eot is not None else eos
        encode, names_answer = config.tokenizer.encode_plain, bool(problems.options.answer_field)
        both = [
            Examples.of(self._prompts(items), [[*encode(_reply(item, names_answer)), end] for item in items])
            for items in (problems.one_epoch(), problems.validation)
        ]
        if self.converts and any((examples.tokens == self.mask).any() for examples in both):
            raise UsageError(f"The token {self.mask} is in the data, so it cannot be the mask. Give another --mask_id.")
        has_blocks = card.block_causal and not self.converts
        own_length = 0 if self.converts else self._planner.defaults.block_length
        block_length = recipe.block_length or own_length or USUAL_BLOCK_LENGTH
        longest = max(self._longest_reply(examples) for examples in both)
        room = config.context - int(min(examples.prompt_lengths.min() for examples in both))
        gen_length = recipe.gen_length or min(divide_up(longest, block_length) * block_length, room)
        if has_blocks:
            self.objective = BlockObjective(self.mask, eos, gen_length, block_length, card.seeded_blocks)
        else:
            self.objective = CanvasObjective(self.mask, eos, gen_length, block_length, card.logit_shift)
        self.training, self.validation = self._usable(both[0], "training")[0], self._usable(both[1], "validation")[0]
        if not (has_blocks or recipe.gen_length):
            _warn_of_padding(self.training, gen_length, block_length)
        epoch = len(self.training) / self.batch_size
        self.steps = recipe.steps or max(round(min(_EPOCHS * epoch, max(_MOST_STEPS, epoch))), 1)

    def _longest_reply(self, examples: Examples) -> int:
        """Return the length of the longest reply that fits the context, so that a larger one spoils no other."""
        lengths = examples.lengths - examples.prompt_lengths
        return int(lengths.masked_fill(examples.lengths > self.config.context, 1).max())

    def _prompts(self, items: Sequence[Item]) -> list[Sequence[int]]:
        return [chat_prompt(self.config.tokenizer, item.messages, self._planner.defaults).ids for item in items]

    def _usable(self, examples: Examples, purpose: str) -> tuple[Examples, torch.Tensor]:
        """Return the examples whose reply fits `gen_length`, with their prompts in the context, and their numbers."""
        gen_length, context = self.objective.gen_length, self.config.context
        is_short = examples.lengths - examples.prompt_lengths <= gen_length
        kept = (is_short & (examples.prompt_lengths + gen_length <= context)).nonzero()[:, 0]
        if left_out := len(examples) - len(kept):
            long_replies = int((~is_short).sum())
            reason = (
                f"{long_replies} answers need more than --gen_length {gen_length}, and {left_out - long_replies} "
                f"prompts leave no room for that length in --max_model_len {context}"
            )
            if not len(kept):
                raise UsageError(f"No problem is left for {purpose}: {reason}. Change the flag, or shorten the text.")
            log.warning("Leaving out %d of the %d problems for %s: %s.", left_out, len(examples), purpose, reason)
        return examples[kept], kept


def _warn_of_padding(examples: Examples, gen_length: int, block_length: int) -> None:
    """Warn if a few long answers set the canvas, which every step and every request then pays for."""
    usual = int((examples.lengths - examples.prompt_lengths).float().quantile(0.99, interpolation="higher"))
    if 2 * (enough := divide_up(usual, block_length) * block_length) <= gen_length:
        log.warning(
            "The longest answer makes the canvas %d tokens, and 99%% of the answers fit in %d. With --gen_length %d, "
            "training leaves the others out and is much faster.",
            *(gen_length, enough, enough),
        )


def _trainable_family(config: EngineConfig, recipe: ActorRecipe) -> TransformerConfig:
    family, card = config.actor_config, config.card
    if not isinstance(family, TransformerConfig) or family.model_class() is not Transformer or card.sliding_window:
        raise UsageError(
            f"train-actor cannot train {config.family_name}, which has its own forward pass. Train a LoRA with PEFT, "
            "and serve it with --adapter_path."
        )
    if recipe.objective == "drafter" and "autoregressive" not in card.algorithms:
        raise UsageError(
            f"A drafter needs a model that decodes autoregressively, and {config.family_name} does not. Give another "
            "--ckpt_path, or --objective diffusion."
        )
    if recipe.objective == "diffusion" and card.is_only_autoregressive and not isinstance(family, LlamaConfig):
        raise UsageError(f"{config.family_name} cannot become a diffusion model. Give a Llama or a Qwen.")
    return family


def _mask_id(config: EngineConfig, asked: int | None, drafts: bool) -> int:
    """Return the model's mask token. For a model without one, return the last special token that chats do not use."""
    tokenizer, special = config.tokenizer, config.special
    if not config.card.is_only_autoregressive:
        if asked not in (None, special.mask):
            raise UsageError(f"{config.family_name}'s mask token is {special.mask}. Leave --mask_id out.")
        return special.mask
    if asked is not None:
        if asked >= tokenizer.size or (asked in special.ends and not drafts):
            raise UsageError(f"--mask_id must be below {tokenizer.size}, and no end token. Give another.")
        return asked
    template = tokenizer.chat_template.source if tokenizer.chat_template else ""
    used = {*special.ends, *tokenizer.frame[0], tokenizer.token_id(tokenizer.named_tokens.get("bos_token", ""))}
    spare = [each for each in tokenizer.special_ids - used if tokenizer.token_bytes(each).decode() not in template]
    if not spare and not (drafts and special.ends):
        raise UsageError("The tokenizer has no spare special token to serve as the mask. Name one with --mask_id.")
    return max(spare or special.ends)


def _reply(item: Item, names_answer: bool) -> str:
    """Return the text to learn: the row's solution, unless the answer's field was named, or its answer as typed."""
    if item.code and not item.solution:
        raise UsageError(f"The problem {item.id!r} has tests, but no solution to learn. Add a field `solution`.")
    return reference_text(replace(item, solution=None) if names_answer else item)
