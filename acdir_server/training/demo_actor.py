"""Trains the demo's actor from scratch: a tokenizer and a five-million-parameter LLaDA."""

import json
import math
import re
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import sdpa_kernel

from acdir_server.networks.families.llada import LLaDAConfig
from acdir_server.networks.kernels.plain import ATTENTION_BACKENDS, PlainKernels
from acdir_server.networks.layers.block import Block
from acdir_server.networks.layers.rotary import rotary_table, rotate
from acdir_server.networks.loader.transformer_store import save_transformer
from acdir_server.networks.models.transformer import Transformer
from acdir_server.training.demo_data import Batches, BatchQueue, Conversations, Masking
from acdir_server.training.demo_tokenizer import BOS, EOS, MASK, SPECIAL_TOKENS, save_tokenizer, train_tokenizer
from acdir_server.training.muon import Muon
from acdir_server.training.recipes import DemoRecipe
from acdir_server.training.replay import Replay
from acdir_server.training.schedule import Schedule

HEAD_SIZE = 32
DECODING_DEFAULTS = {"gen_length": 96, "block_length": 32, "max_gen_length": 96, "tokens_per_step": 2}
_WARMUP_STEPS = 200


def _before_attention(block: Block, residual: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    queries, keys, values = block.begin(residual, None, PlainKernels())[1].unflatten(-1, (3, -1, HEAD_SIZE)).unbind(1)
    return rotate(queries, table), rotate(keys, table), values.contiguous()


def _after_attention(block: Block, residual: Tensor, mixed: Tensor) -> Tensor:
    residual, update = block.end(residual, mixed, PlainKernels())
    return residual + update


def _weighted_loss(model: Transformer, residual: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    features = PlainKernels().add_norm(residual, None, model.ln_f, model.config.rms_norm_eps)[1]
    losses = functional.cross_entropy(model.head(features).float(), targets, reduction="none")
    return (losses * weights).sum() / weights.sum().clamp(min=1)


class Learner:
    """Takes one optimiser step per call, on the cross-entropy of masked tokens.

    Everything except attention runs on flat token rows, so that three compiled functions serve every layer and length.
    """

    def __init__(self, model: Transformer, masking: Masking) -> None:
        config, device = model.config, model.ln_f.device
        self.model, self.masking, self.on_gpu = model, masking, device.type == "cuda"
        self.table = rotary_table(config, config.max_sequence_length, device)
        parts: list[Callable[..., Any]] = [_before_attention, _after_attention, _weighted_loss]
        self.before, self.after, self.loss = (torch.compile(part) if self.on_gpu else part for part in parts)
        self.rate, self.embedding_rate, self.loss_sum = (torch.zeros((), device=device) for _ in range(3))
        self.muon = Muon(parameter for parameter in model.blocks.parameters() if parameter.dim() == 2)
        groups: list[dict[str, Any]] = [
            {"params": [model.wte.weight], "lr": self.embedding_rate, "weight_decay": 0.003},
            {"params": [model.head.weight], "lr": self.rate, "weight_decay": 0.05},
            {"params": [p for p in model.parameters() if p.dim() == 1], "lr": self.rate, "weight_decay": 0.0},
        ]
        self.adam = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=self.on_gpu, capturable=self.on_gpu)

    def __call__(self, batch: Tensor) -> None:
        masked, targets, weights = self.masking(batch)
        autocast = torch.autocast(batch.device.type, torch.bfloat16, enabled=self.on_gpu, cache_enabled=False)
        with autocast, sdpa_kernel(ATTENTION_BACKENDS):
            loss = self.loss(self.model, self._encode(masked), targets.flatten().long(), weights.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.embedding_rate.copy_(10 * self.rate)
        self.adam.step()
        self.muon.step(self.rate)
        self.model.zero_grad()
        self.loss_sum += loss.detach()

    def _encode(self, tokens: Tensor) -> Tensor:
        rows, length = tokens.shape
        residual, table = self.model.wte(tokens.flatten()), self.table[:length].repeat(rows, 1)
        for block in self.model.blocks:
            by_head = [
                part.unflatten(0, (rows, length)).transpose(1, 2) for part in self.before(block, residual, table)
            ]
            mixed = functional.scaled_dot_product_attention(by_head[0], by_head[1], by_head[2])
            residual = self.after(block, residual, mixed.transpose(1, 2).reshape(rows * length, -1))
        return residual


def build_tokenizer(recipe: DemoRecipe) -> Tokenizer:
    conversations = Conversations(recipe.seed)
    special = re.compile("|".join(map(re.escape, SPECIAL_TOKENS)))
    texts = (text for _ in range(5 * recipe.vocab_size) for text in conversations.draw())
    return train_tokenizer((piece for text in texts for piece in special.split(text)), recipe.vocab_size)


def build_actor(recipe: DemoRecipe, tokenizer: Tokenizer) -> Transformer:
    config = LLaDAConfig(
        d_model=recipe.heads * HEAD_SIZE,
        n_layers=recipe.layers,
        n_heads=recipe.heads,
        mlp_hidden_size=recipe.heads * HEAD_SIZE * 5 // 2,
        embedding_size=recipe.vocab_size,
        mask_token_id=tokenizer.token_to_id(MASK),
        eos_token_id=tokenizer.token_to_id(EOS),
        rope_theta=10000.0,
    )
    return Transformer(config)


def _run_schedule(recipe: DemoRecipe, learner: Learner, batches: BatchQueue) -> dict[str, Any]:
    """Run the training loop, and return its statistics."""
    learn = Replay(learner) if learner.on_gpu else learner
    started = time.monotonic()
    schedule = Schedule(recipe.steps, started + (recipe.max_seconds or math.inf), _WARMUP_STEPS, learner.loss_sum)
    while not schedule.is_over:
        learner.rate.fill_(recipe.learning_rate * schedule.rate_share)
        learn(next(batches))
        schedule.advance()
    figures = {"steps_taken": schedule.step, "distinct_batches": batches.fresh_count}
    return figures | {"seconds": round(time.monotonic() - started), "final_loss": round(schedule.loss, 4)}


def train_demo_actor(recipe: DemoRecipe, device: torch.device, folder: Path) -> None:
    """Train, and write a whole checkpoint into `folder`."""
    torch.manual_seed(recipe.seed)
    tokenizer = build_tokenizer(recipe)
    # The data workers start here, and produce batches while the layer compiles.
    with closing(BatchQueue(Batches(tokenizer, recipe.batch_tokens, recipe.seed), recipe.workers, device)) as batches:
        model = build_actor(recipe, tokenizer).to(device)
        record = recipe.model_dump() | _run_schedule(recipe, Learner(model, Masking(tokenizer)), batches)

    save_transformer(model, folder, torch.float16)
    save_tokenizer(tokenizer, folder)
    generation = {"bos_token_id": tokenizer.token_to_id(BOS), "eos_token_id": tokenizer.token_to_id(EOS)}
    record["device"] = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    for name, content in (("generation_config", {**generation, "acdir": DECODING_DEFAULTS}), ("training", record)):
        (folder / f"{name}.json").write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
