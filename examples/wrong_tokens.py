"""How well critics find an actor's wrong tokens in reference solutions, beside the actor's own probability.

For each solution, a tenth to a half of one block is masked, and the actor fills it in one pass. A second pass shows
the result to the critics. A guess is wrong if it differs from the reference. Only guesses are scored.

`--fit` also trains a critic on this very task. It learns token scores alone, so it is a yardstick, not one to serve.

The figures in docs/benchmarks.md come from:

    actor="--ckpt_path answerdotai/ModernBERT-base --actor_forward_dtype bfloat16"
    acdir train-critic $actor --data train.jsonl --scorer number --output critic --no-use_chat_template \
      --gen_length 64 --block_steps 1 --thresholds 0 --sweep_thresholds 0 \
      --rollouts 32 --supervised_steps 500 --supervised_batch 16 --answer_steps 0 --validation_size 2
    python examples/wrong_tokens.py $actor --critic_ckpt_path critic --data test.jsonl
"""

import argparse
import dataclasses
import random

import numpy as np
import torch
from acdir_server.metrics.datafile import Item, read_items
from acdir_server.metrics.tables import markdown_table
from acdir_server.networks.critic.config import CriticConfig, actor_fit
from acdir_server.networks.critic.inputs import VisibleSet
from acdir_server.networks.critic.network import Critic
from acdir_server.networks.critic.store import load_critic, random_critic
from acdir_server.networks.loader.checkpoint import locate
from scipy.stats import rankdata
from torch import Tensor
from torch.nn import functional

from acdir_server import Engine
from acdir_server.settings import RequestSettings
from acdir_server.training.probe import Probe
from acdir_server.training.problem_sets import written_solution

BLOCK, BLOCKS = 32, 2
Examples = dict[str, Tensor]  # The fields of a VisibleSet, and `guessed` and `wrong`, all [solutions, ...].


def make_examples(engine: Engine, path: str, count: int) -> Examples:
    items, probe = read_items(path), Probe(engine)
    torch.manual_seed(0)
    made = [example(engine, probe, item) for item in random.Random(0).sample(items, min(count, len(items)))]
    return {name: torch.cat([each[name] for each in made]) for name in made[0]}


def example(engine: Engine, probe: Probe, item: Item) -> Examples:
    mask, device = engine.config.special.mask, engine.models.device
    prompt = torch.tensor([engine.planner.jobs([item.messages], RequestSettings())[0].prompt.ids], device=device).int()
    written = engine.config.tokenizer.encode_plain(written_solution(item))[: BLOCK * BLOCKS]
    reference = functional.pad(torch.tensor([written], device=device), (0, BLOCK * BLOCKS - len(written))).int()
    start = int(torch.randint(len(written), ())) // BLOCK * BLOCK
    block, places = slice(start, start + BLOCK), torch.arange(BLOCK * BLOCKS, device=device)[None]
    known = places < min(len(written), block.stop)
    shown = known & (places >= start)
    guessed = shown & (torch.rand(shown.shape, device=device) < 0.1 + 0.4 * torch.rand(()).item())

    first = probe(prompt, reference.masked_fill(guessed | ~known, mask), guessed, reference)
    tokens = torch.where(guessed, first.choice, reference)
    second = probe(prompt, tokens.masked_fill(~known, mask), shown, tokens, with_hidden=True)
    assert second.hidden is not None
    by_position = {
        "present": shown,
        "probability": second.asked_probability,
        "commit_probability": torch.where(guessed, first.choice_probability, 1.0),
        "agrees": second.choice == tokens,
        "age": 2.0 - guessed.float(),
        "distance": torch.zeros_like(second.asked_probability),
        "guessed": guessed,
        "wrong": tokens != reference,
    }
    return {name: values[:, block] for name, values in by_position.items()} | {
        "hidden": functional.pad(second.hidden, (0, 0, 0, 0, 0, BLOCK - len(second.hidden)))[None],
        "time": 1 - known.float().mean(1),
    }


def visible_set(examples: Examples, rows: Tensor) -> VisibleSet:
    return VisibleSet(**{field.name: examples[field.name][rows] for field in dataclasses.fields(VisibleSet)})


def fit(config: CriticConfig, examples: Examples, epochs: int = 4, batch: int = 16, rate: float = 1e-3) -> Critic:
    torch.manual_seed(0)
    critic = random_critic(config).to(examples["wrong"].device).requires_grad_(True)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(examples["wrong"])).split(batch)]
    optimizer = torch.optim.AdamW(critic.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=len(batches))
    for rows in batches:
        scores, wrong = critic(visible_set(examples, rows)).token_scores, examples["wrong"][rows].float()
        optimizer.zero_grad()
        functional.binary_cross_entropy_with_logits(scores, wrong, examples["guessed"][rows].float()).backward()
        optimizer.step()
        schedule.step()
    return critic


@torch.no_grad()
def doubts(critic: Critic, examples: Examples) -> Tensor:
    batches = torch.arange(len(examples["wrong"])).split(64)
    return torch.cat([critic(visible_set(examples, rows)).token_scores for rows in batches])


def auroc(scores: np.ndarray, wrong: np.ndarray) -> float:
    """The chance that a wrong token scores above a right one. A tie counts half."""
    return (rankdata(scores)[wrong].mean() - (wrong.sum() + 1) / 2) / (~wrong).sum()


def report(scores: dict[str, Tensor], examples: Examples, draws: int = 1000) -> str:
    """The intervals come from drawing whole solutions again, the same ones for every score."""
    guessed, wrong = examples["guessed"].cpu().numpy(), examples["wrong"].cpu().numpy()
    samples = [np.arange(len(wrong)), *np.random.default_rng(0).integers(len(wrong), size=(draws, len(wrong)))]
    areas = {
        name: np.array([auroc(own.cpu().numpy()[rows][guessed[rows]], wrong[rows][guessed[rows]]) for rows in samples])
        for name, own in scores.items()
    }

    def text(values: np.ndarray, form: str) -> str:
        low, high = np.percentile(values[1:], (2.5, 97.5))
        return f"{values[0]:{form}} [{low:{form}}, {high:{form}}]"

    first = next(iter(areas.values()))
    rows = [(name, text(own, ".3f"), "" if own is first else text(own - first, "+.3f")) for name, own in areas.items()]
    table = markdown_table(("score", "AUROC [95%]", "over the first"), rows)
    return f"{len(wrong)} solutions, {guessed.sum()} guesses, {wrong.sum() / guessed.sum():.1%} wrong\n\n{table}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ckpt_path", required=True, help="The actor.")
    parser.add_argument("--actor_forward_dtype")
    parser.add_argument("--data", required=True, help="Questions with worked solutions, to score on.")
    parser.add_argument("--solutions", type=int, default=500, help="How many of them.")
    parser.add_argument("--critic_ckpt_path", nargs="*", default=[], help="Critics from `acdir train-critic`.")
    parser.add_argument("--fit", metavar="DATA", help="Other solutions, to train the yardstick on.")
    parser.add_argument("--fit_solutions", type=int, default=1500, help="How many of them.")
    args = parser.parse_args()

    critics = {name: load_critic(locate(name, "critic")) for name in args.critic_ckpt_path}
    with Engine(args.ckpt_path, actor_forward_dtype=args.actor_forward_dtype, use_chat_template=False) as engine:
        for name, critic in critics.items():
            critic.to(engine.models.device).config.check_fits(engine.config.card, name)
        examples = make_examples(engine, args.data, args.solutions)
        if args.fit:
            config = CriticConfig(actor_fit(engine.config.card))
            critics["critic fitted to this task"] = fit(config, make_examples(engine, args.fit, args.fit_solutions))
    scores = {
        "actor's probability at the commit": -examples["commit_probability"],
        "actor's probability a pass later": -examples["probability"],
    }
    print(report(scores | {name: doubts(critic, examples) for name, critic in critics.items()}, examples))


if __name__ == "__main__":
    main()
