"""A tiny LLaDA checkpoint with random weights and a byte tokenizer, which needs no outside file."""

import json

import torch
from acdir_server.networks.critic_config import CriticConfig, actor_fit
from acdir_server.networks.critic_store import random_critic, save_critic
from acdir_server.networks.llada_config import LLaDAConfig
from acdir_server.networks.llada_store import random_llada, save_llada
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

EOS, MASK, EOT = 256, 257, 258
CONFIG = LLaDAConfig(
    d_model=64,
    n_layers=3,
    n_heads=2,
    mlp_hidden_size=96,
    embedding_size=264,
    mask_token_id=MASK,
    eos_token_id=EOS,
    max_sequence_length=512,
    rope_theta=100.0,
)


def write_tokenizer(folder):
    vocabulary = {character: index for index, character in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|mdm_mask|>", "<|eot_id|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for message in messages %}{{ message['content'] }}<|eot_id|>{% endfor %}"
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>", "chat_template": template}))


def write_checkpoint(folder):
    """The actor in `folder`, and a critic in `folder`/critic. Large weights make each token depend on its context."""
    model = random_llada(CONFIG, torch.device("cpu"), torch.float32)
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.disk_tensors().items():
        if tensor.dim() == 1:
            tensor.uniform_(0.5, 1.5, generator=generator)
        else:
            tensor.mul_(25 if name.endswith("transformer.ff_out.weight") else 10)
    save_llada(model, folder)
    write_tokenizer(folder)
    save_critic(random_critic(CriticConfig(actor_fit(CONFIG.card), width=32, heads=2)), folder / "critic")
    return folder
