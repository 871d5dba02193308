"""A stored critic's config.json: its format version, sizes, actor and training record."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from ..card import ActorCard
from ..loader.checkpoint import CheckpointError, read_json

FORMAT = "acdir-critic"
FORMAT_VERSION = 3  # Version 1 has only the token network, as the field defaults assume. Version 2 adds an answer head.
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "critic.safetensors"
HOW_TO_TRAIN = "Train one with: acdir train-critic --ckpt_path ACTOR --data FILE --output DIR"


def actor_fit(card: ActorCard) -> dict[str, Any]:
    """Return the properties that an actor must share with the actor that the critic was trained for."""
    return {
        "architecture": card.architecture,
        "width": card.width,
        "layers": card.layers,
        "vocab_size": card.vocab_size,
        "hidden_layers": list(card.hidden_layers),
    }


@dataclass(frozen=True)
class CriticConfig:
    actor: dict[str, Any]  # `actor_fit`, and optionally the actor's `name`.
    width: int = 128
    layers: int = 2
    heads: int = 4
    time_embed_dim: int = 32
    safe_confidence: float | None = None  # Skip the closing pass if all the last commits were this confident.
    training: dict[str, Any] = field(default_factory=dict)
    answer_layers: int = 0  # The answer head's layers; 0 means no head.
    accept_score: float = 0.9  # With tries left, an answer that scores below this is decoded again.
    remask_above: float = 0.0  # A step's third and further remasks need a token score above this.
    judge_layers: int = 0  # 0 means no judge. The judge replaces the answer head.
    gate_layers: int = 0  # 0 means no gate.
    settings: dict[str, Any] = field(default_factory=dict)  # The decoding settings that validation chose.

    @property
    def judges_answers(self) -> bool:
        return self.answer_layers > 0 or self.judge_layers > 0

    @classmethod
    def read(cls, path: Path) -> "CriticConfig":
        """Read the config of the critic at `path`: its folder, or a file in that folder."""
        file = config_path(path)
        if (path.is_file() and path.suffix not in (".safetensors", ".json")) or not file.is_file():
            raise CheckpointError(
                f"{path} is no ACDiR critic, which is {WEIGHTS_FILE} beside {CONFIG_FILE}; pickles are never read. "
                + HOW_TO_TRAIN
            )
        found = read_json(file)
        if found.get("format") != FORMAT or not isinstance(found.get("actor"), dict):
            raise CheckpointError(f"{file} does not describe an ACDiR critic. {HOW_TO_TRAIN}")
        if found.get("format_version") not in range(1, FORMAT_VERSION + 1):
            raise CheckpointError(
                f"{file} has format version {found.get('format_version')!r}, and this release reads "
                f"up to {FORMAT_VERSION}. Upgrade ACDiR."
            )
        config = cls(**{spec.name: found[spec.name] for spec in fields(cls) if spec.name in found})
        sizes = (config.width, config.layers, config.heads, config.time_embed_dim)
        optional = (config.answer_layers, config.judge_layers, config.gate_layers)
        all_integers = all(isinstance(size, int) for size in (*sizes, *optional))
        if not all_integers or min(sizes) < 1 or min(optional) < 0 or config.width % config.heads:
            raise CheckpointError(f"{file} holds impossible sizes. {HOW_TO_TRAIN}")
        if not isinstance(config.accept_score, int | float) or not 0 <= config.accept_score <= 1:
            raise CheckpointError(f"accept_score in {file} is {config.accept_score!r}. Give a number from 0 to 1.")
        if not isinstance(config.remask_above, int | float):
            raise CheckpointError(f"remask_above in {file} is {config.remask_above!r}. Give a number.")
        return config

    def as_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(self)}

    def check_fits(self, card: ActorCard, source: object) -> None:
        for key, value in actor_fit(card).items():
            if self.actor.get(key) != value:
                raise CheckpointError(
                    f"The critic {source} was trained for an actor with {key} {self.actor.get(key)}, and this actor "
                    f"has {value}. {HOW_TO_TRAIN}"
                )


def config_path(path: Path) -> Path:
    if path.is_dir():
        return path / CONFIG_FILE
    return path if path.suffix == ".json" else path.with_name(CONFIG_FILE)


def weights_path(path: Path) -> Path:
    return path if path.suffix == ".safetensors" and path.is_file() else config_path(path).with_name(WEIGHTS_FILE)
