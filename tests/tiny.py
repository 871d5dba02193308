"""A tiny checkpoint of each family, with random weights and a byte tokenizer. They need no outside file."""

import json

import torch
from acdir_server.networks.critic.config import CriticConfig, actor_fit
from acdir_server.networks.critic.store import random_critic, save_critic
from acdir_server.networks.families import read_family_config
from acdir_server.networks.families.llada import LLaDAConfig
from acdir_server.networks.loader.transformer_store import random_transformer, save_transformer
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
_SIZES = {
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 96,
    "vocab_size": 264,
    "max_position_embeddings": 512,
    "rope_theta": 100.0,
    "rms_norm_eps": 1e-6,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "num_shared_experts": 1}
_EXPERTS |= {"moe_intermediate_size": 32, "routed_scaling_factor": 2.5, "first_k_dense_replace": 1}
# Each family's config.json, and the names of its tokens MASK and EOT.
FAMILIES = {
    "dream": ({"architectures": ["DreamModel"], **_SIZES}, "<|mask|>", "<|im_end|>"),
    "sdar": ({"architectures": ["SDARForCausalLM"], **_SIZES, "head_dim": 32}, "<|MASK|>", "<|im_end|>"),
    "llada2": (
        {"architectures": ["LLaDA2MoeModelLM"], **_SIZES, "head_dim": 32, **_EXPERTS},
        "<|mask|>",
        "<|role_end|>",
    ),
}


def write_tokenizer(folder, mask="<|mdm_mask|>", eot="<|eot_id|>"):
    vocabulary = {character: index for index, character in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", mask, eot])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for message in messages %}{{ message['content'] }}" + eot + "{% endfor %}"
    config = {"eos_token": "<|endoftext|>", "mask_token": mask, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_checkpoint(folder):
    """LLaDA in `folder`, and a critic in `folder`/critic."""
    write_weights(CONFIG, folder)
    write_tokenizer(folder)
    return folder


def write_family(folder, name, **changes):
    """The same for one of `FAMILIES`, with changes to its config.json."""
    config, mask, eot = FAMILIES[name]
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | changes))
    write_weights(read_family_config(folder), folder)
    write_tokenizer(folder, mask, eot)
    return folder


def write_weights(config, folder):
    """Large weights make each token depend on its context."""
    model = random_transformer(config, torch.device("cpu"), torch.float32)
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.disk_tensors().items():
        if name.endswith("bias"):
            tensor.normal_(std=0.3, generator=generator)
        elif tensor.dim() == 1:
            tensor.uniform_(0.5, 1.5, generator=generator)
        else:
            tensor.mul_(25 if name == f"{config.tensor_names.head}.weight" else 10)
    save_transformer(model, folder)
    save_critic(random_critic(CriticConfig(actor_fit(config.card), width=32, heads=2)), folder / "critic")
