"""The mask and the end tokens, from the checkpoint, its tokenizer and the flags."""

import logging
from dataclasses import dataclass

from acdir_server.errors import UsageError
from acdir_server.networks.card import ActorCard
from acdir_server.networks.transformer_config import TransformerConfig
from acdir_server.options import EngineOptions
from acdir_server.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SpecialIds:
    mask: int
    eos: int | None
    eot: int | None
    other_ends: tuple[int, ...] = ()  # At most two.

    @property
    def ends(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(token for token in (self.eos, self.eot, *self.other_ends) if token is not None))


def special_ids(
    options: EngineOptions, card: ActorCard, tokenizer: Tokenizer, family: TransformerConfig | None
) -> SpecialIds:
    if tokenizer.size > card.vocab_size:
        raise UsageError(
            f"The tokenizer has {tokenizer.size} tokens and the model only {card.vocab_size}. "
            "Point --tokenizer_path at the model's own tokenizer."
        )
    own_mask, own_eos = (None, None) if options.random_weights else (card.mask_id, card.eos_id)
    # BERT's and RoBERTa's files leave the names of their special tokens to transformers' code.
    mask = _first(own_mask, tokenizer.mask_id, options.mask_id, *map(tokenizer.token_id, ("[MASK]", "<mask>")))
    if mask is None:
        raise UsageError("Neither the checkpoint nor its tokenizer names a mask token. Give it with --mask_id.")
    if options.mask_id not in (None, mask):
        log.warning("--mask_id %s is not used: the checkpoint's own mask token is %s.", options.mask_id, mask)
    eos = options.eos_id if options.eos_id >= 0 else _first(own_eos, tokenizer.eos_id, *tokenizer.frame[1][-1:])
    listed = family.other_end_ids if family and own_eos is not None and options.eos_id < 0 else ()
    for name, token in (("mask", mask), ("eos", eos), *(("eos", token) for token in listed)):
        if token is not None and not (isinstance(token, int) and 0 <= token < card.vocab_size):
            raise UsageError(f"The {name} id {token} is not among the model's {card.vocab_size} tokens. Correct it.")
    names = family.end_tokens if family else ()
    named = [tokenizer.token_id(name) for name in names]
    eot = _first(*named, *map(tokenizer.token_id, ("<|eot_id|>", tokenizer.named_tokens.get("eot_token", ""))))
    others = tuple(token for token in dict.fromkeys((*named, *listed)) if token is not None and token not in (eos, eot))
    if len(others) > 2:
        raise UsageError("The checkpoint names more than four end tokens. Give the one to stop at as --eos_id.")
    return SpecialIds(mask, eos, eot, others)


def _first(*tokens: int | None) -> int | None:
    return next((token for token in tokens if token is not None), None)
