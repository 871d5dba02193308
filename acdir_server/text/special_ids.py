"""The mask and the end tokens, from the checkpoint, its tokenizer and the flags."""

import logging
from dataclasses import dataclass
from pathlib import Path

from acdir_server.errors import UsageError
from acdir_server.networks.card import ActorCard
from acdir_server.networks.loader.checkpoint import read_json
from acdir_server.networks.transformer_config import TransformerConfig
from acdir_server.options import EngineOptions
from acdir_server.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

NO_MASK = -1  # The `mask` of a model that has none. Sampling rules out no token for it.


@dataclass(frozen=True)
class SpecialIds:
    mask: int
    eos: int | None
    eot: int | None
    other_ends: tuple[int, ...] = ()

    @property
    def ends(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(token for token in (self.eos, self.eot, *self.other_ends) if token is not None))


def special_ids(
    options: EngineOptions, card: ActorCard, tokenizer: Tokenizer, family: TransformerConfig | None, folder: Path
) -> SpecialIds:
    """Return the special ids of the checkpoint in `folder`. --eos_id replaces the end ids that its configs list."""
    if tokenizer.size > card.vocab_size:
        raise UsageError(
            f"The tokenizer has {tokenizer.size} tokens and the model only {card.vocab_size}. "
            "Point --tokenizer_path at the model's own tokenizer."
        )
    own_mask, own_eos = (None, None) if options.random_weights else (card.mask_id, card.eos_id)
    # BERT's and RoBERTa's files leave the names of their special tokens to transformers' code.
    mask = _first(own_mask, tokenizer.mask_id, options.mask_id, *map(tokenizer.token_id, ("[MASK]", "<mask>")))
    if "diffusion" not in card.algorithms:
        mask = NO_MASK
    elif mask is None:
        raise UsageError("Neither the checkpoint nor its tokenizer names a mask token. Give it with --mask_id.")
    if options.mask_id is not None and mask == NO_MASK:
        raise UsageError("This model has no masks. Leave --mask_id out.")
    if options.mask_id not in (None, mask):
        log.warning("--mask_id %s is not used: the checkpoint's own mask token is %s.", options.mask_id, mask)
    listed: tuple[int, ...] = ()
    if options.eos_id < 0 and not options.random_weights:
        listed = (*(family.other_end_ids if family else ()), *_generation_end_ids(folder, card.vocab_size))
    eos = _first(own_eos, tokenizer.eos_id, *tokenizer.frame[1][-1:], *listed) if options.eos_id < 0 else options.eos_id
    for name, token in (
        ("mask", None if mask == NO_MASK else mask),
        ("eos", eos),
        *(("eos", token) for token in listed),
    ):
        if token is not None and not (isinstance(token, int) and 0 <= token < card.vocab_size):
            raise UsageError(f"The {name} id {token} is not among the model's {card.vocab_size} tokens. Correct it.")
    names = family.end_tokens if family else ()
    named = [tokenizer.token_id(name) for name in names]
    eot = _first(*named, *map(tokenizer.token_id, ("<|eot_id|>", tokenizer.named_tokens.get("eot_token", ""))))
    others = tuple(token for token in dict.fromkeys((*named, *listed)) if token is not None and token not in (eos, eot))
    return SpecialIds(mask, eos, eot, others)


def _generation_end_ids(folder: Path, vocab_size: int) -> list[int]:
    """Return the `eos_token_id` of generation_config.json, at which transformers' `generate` stops."""
    path = folder / "generation_config.json"
    given = read_json(path).get("eos_token_id") if path.exists() else None
    ids = [] if given is None else given if isinstance(given, list) else [given]
    if not all(type(token) is int for token in ids):
        raise UsageError(f"{path}: eos_token_id must be a token id or a list of them. Correct it, or give --eos_id.")
    return [token for token in ids if 0 <= token < vocab_size]  # The model cannot write any other.


def _first(*tokens: int | None) -> int | None:
    return next((token for token in tokens if token is not None), None)
