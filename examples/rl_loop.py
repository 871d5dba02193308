"""A small RL loop: sample from a server, update a LoRA adapter, and reload it.

    acdir serve --enable_admin --enable_lora
    python examples/rl_loop.py --output my-adapter

The demo actor writes a whole answer in two passes here, so its tokens often clash. A reply is rewarded if its equation
and its final answer are right. As in GRPO, a sample's advantage is its reward less its group's mean. `commit_steps`
gives the canvas that each token was drawn on, so the trainer recomputes the probabilities that the server sampled from.
"""

import argparse
import json
import re
from pathlib import Path

import httpx
import torch
from acdir_server.metrics.demo_task import final_answer, problem_stream, problems
from acdir_server.metrics.intervals import paired_difference
from safetensors.torch import load_file, save_file
from torch.nn import functional

from acdir_server.config.engine_config import DEMO_ACTOR

NAME, RANK, GROUP, TEMPERATURE = "rl", 8, 8, 1.0
OPERATIONS = (1, 1)  # A solution with one equation fits on the canvas.
EQUATION = re.compile(r"\d+ [-+*/] \d+ = \d+")
DECODING = {"gen_length": 24, "block_length": 24, "steps": 2, "remask_method": "actor_only", "ignore_eos": True}
TARGETS = ["q_proj", "k_proj", "v_proj", "attn_out", "ff_proj", "up_proj"]


class Actor:
    """LLaDA's forward pass with a LoRA adapter. For a real model, use transformers and PEFT instead."""

    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        stored = load_file(folder / "model.safetensors")
        self.weights = {name.removesuffix(".weight"): weight.float() for name, weight in stored.items()}
        self.lora = {
            name: {
                "A": torch.randn(RANK, weight.shape[1]) / weight.shape[1] ** 0.5,
                "B": torch.zeros(len(weight), RANK),
            }
            for name, weight in self.weights.items()
            if name.endswith(tuple(TARGETS))
        }
        self.parameters = [each.requires_grad_() for pair in self.lora.values() for each in pair.values()]

    def linear(self, name, states):
        output, lora = states @ self.weights[name].T, self.lora.get(name)
        return output + states @ lora["A"].T @ lora["B"].T if lora else output

    def norm(self, name, states):
        return functional.rms_norm(states, states.shape[-1:], self.weights[name], self.config["rms_norm_eps"])

    def logits(self, ids):
        config, states = self.config, self.weights["model.transformer.wte"][ids]
        size = config["d_model"] // config["n_heads"]
        angles = torch.outer(torch.arange(ids.shape[1]), config["rope_theta"] ** (-torch.arange(0, size, 2) / size))

        def rotated(heads):
            turned = torch.complex(*heads.chunk(2, -1)) * torch.exp(1j * angles)
            return torch.cat((turned.real, turned.imag), -1)

        for block in (f"model.transformer.blocks.{layer}." for layer in range(config["n_layers"])):
            normed = self.norm(block + "attn_norm", states)
            q, k, v = (
                self.linear(block + name, normed).unflatten(-1, (-1, size)).transpose(1, 2) for name in TARGETS[:3]
            )
            attended = functional.scaled_dot_product_attention(rotated(q), rotated(k), v)
            states = states + self.linear(block + "attn_out", attended.transpose(1, 2).flatten(2))
            normed = self.norm(block + "ff_norm", states)
            gated = functional.silu(self.linear(block + "ff_proj", normed)) * self.linear(block + "up_proj", normed)
            states = states + self.linear(block + "ff_out", gated)
        return self.linear("model.transformer.ff_out", self.norm("model.transformer.ln_f", states))

    def save(self, folder):
        """Write the adapter in PEFT's format."""
        folder.mkdir(parents=True, exist_ok=True)
        tensors = {
            f"base_model.model.{name}.lora_{part}.weight": tensor.detach()
            for name, pair in self.lora.items()
            for part, tensor in pair.items()
        }
        save_file(tensors, folder / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": TARGETS}
        (folder / "adapter_config.json").write_text(json.dumps(config))


def token_logprobs(actor, choice):
    """Return each token's log-probability on the canvas of the step that committed it."""
    prompt, tokens, steps = (torch.tensor(choice[key]) for key in ("prompt_token_ids", "token_ids", "commit_steps"))
    canvases = torch.where(steps < torch.arange(steps.max() + 1)[:, None], tokens, actor.config["mask_token_id"])
    logits = actor.logits(torch.cat((prompt.expand(len(canvases), -1), canvases), 1))
    return -functional.cross_entropy(
        logits[steps, len(prompt) + torch.arange(len(tokens))] / TEMPERATURE, tokens, reduction="none"
    )


def post(client, route, **body):
    response = client.post(route, json=body)
    if response.is_error:
        raise SystemExit(f"{route} answered {response.status_code}: {response.text}")
    return response


def is_right(reply, problem):
    return EQUATION.findall(reply) == EQUATION.findall(problem.solution) and final_answer(reply) == problem.answer


def sample(client, problem, **fields):
    """Return the adapter's choices for a problem, and their rewards."""
    messages = [{"role": "user", "content": problem.question}]
    choices = post(client, "/v1/chat/completions", model=NAME, messages=messages, **DECODING, **fields).json()[
        "choices"
    ]
    return choices, [is_right(each["message"]["content"], problem) for each in choices]


def add_gradient(actor, client, problem, seed):
    """Add one group's policy gradient. Return its mean reward, and the largest gap to the served log-probabilities."""
    wanted = {"return_token_ids": True, "logprobs": True, "logprobs_mode": "processed_logprobs"}
    choices, rewards = sample(client, problem, n=GROUP, temperature=TEMPERATURE, seed=seed, **wanted)
    mean, gap = sum(rewards) / GROUP, 0.0
    for choice, reward in zip(choices, rewards, strict=True):
        if reward != mean:
            logprobs = token_logprobs(actor, choice)
            (-(reward - mean) * logprobs.sum()).backward()
            served = torch.tensor([each["logprob"] for each in choice["logprobs"]["content"]])
            gap = max(gap, (logprobs - served).abs().max().item())
    return mean, gap


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:23333")
    parser.add_argument("--output", type=Path, required=True, help="The adapter's folder. The server must see it too.")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--problems", type=int, default=4, help="In each round.")
    parser.add_argument("--held_out", type=int, default=200)
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    actor, client = Actor(DEMO_ACTOR), httpx.Client(base_url=args.url, timeout=600)
    optimizer = torch.optim.Adam(actor.parameters, args.lr)
    training, held_out = problem_stream(args.seed, "train", OPERATIONS), problems(args.held_out, 0, "test", OPERATIONS)

    def reload():
        actor.save(args.output)
        post(client, "/v1/load_lora_adapter", lora_name=NAME, lora_path=str(args.output.resolve()), load_inplace=True)

    def greedy_rewards():
        return [sample(client, problem, temperature=0)[1][0] for problem in held_out]

    reload()
    before = greedy_rewards()
    for index in range(args.rounds):
        seeds = torch.randint(2**31, (args.problems,)).tolist()
        rewards, gaps = zip(*(add_gradient(actor, client, next(training), seed) for seed in seeds), strict=True)
        optimizer.step()
        optimizer.zero_grad()
        reload()
        print(f"round {index + 1}: reward {sum(rewards) / len(rewards):.2f}, log-probability gap {max(gaps):.0e}")
    after = greedy_rewards()
    change = paired_difference(before, after).difference.percent(sign=True)
    print(f"held out: {sum(before)} of {len(held_out)} right before, and {sum(after)} after: {change} points")


if __name__ == "__main__":
    main()
