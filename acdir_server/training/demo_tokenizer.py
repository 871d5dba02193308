"""The demo's tokenizer: byte-level BPE with one token per digit, and LLaDA's special tokens and chat format."""

import json
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

BOS, EOS, MASK = "<|startoftext|>", "<|endoftext|>", "<|mdm_mask|>"
HEADER_START, HEADER_END, EOT = "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"
SPECIAL_TOKENS = [BOS, EOS, MASK, HEADER_START, HEADER_END, EOT]

# A space attaches to the next digit, word or sign, so a number's first digit has different tokens from later digits.
_PIECE = r" ?\p{N}| ?\p{L}+| ?[^\s\p{L}\p{N}]|\s+(?!\S)|\s+"


def _header(role: str) -> str:
    return f"{HEADER_START}{role}{HEADER_END}\n\n"


CHAT_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}"
    + _header("{{ turn.role }}")
    + "{{ turn.content | trim }}"
    + EOT
    + "{% endfor %}"
    + f"{{{{ {json.dumps(_header('assistant'))} }}}}"  # As an expression, since Jinja drops a template's last newline.
)


def render_chat(turns: list[tuple[str, str]]) -> str:
    """Return what CHAT_TEMPLATE renders for (role, content) turns, without Jinja, which is too slow for training."""
    return BOS + "".join(_header(role) + content.strip() + EOT for role, content in turns) + _header("assistant")


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_PIECE), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    roles = {"bos_token": BOS, "eos_token": EOS, "pad_token": EOS}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE, **roles}
    for name, content in (("tokenizer_config.json", config), ("special_tokens_map.json", roles)):
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
