"""Adapters as PEFT writes them, for a model with the official LLaDA's module names."""

import json

import peft
import torch
from acdir_server.networks.families.llada import LLaDAConfig
from safetensors.torch import load_file, save_file
from torch import nn


class OfficialLLaDA(nn.Module):
    """The modules that PEFT adapts. They never run."""

    def __init__(self, folder):
        super().__init__()
        config = LLaDAConfig.read(folder)
        width, inner, vocabulary = config.d_model, config.mlp_hidden_size, config.embedding_size

        def block():
            sizes = dict.fromkeys(("q_proj", "k_proj", "v_proj", "attn_out"), (width, width))
            sizes |= {"ff_proj": (width, inner), "up_proj": (width, inner), "ff_out": (inner, width)}
            linears = {name: nn.Linear(*size, bias=False) for name, size in sizes.items()}
            return _holder(attn_norm=nn.RMSNorm(width), ff_norm=nn.RMSNorm(width), **linears)

        transformer = nn.ModuleDict(
            {
                "wte": nn.Embedding(vocabulary, width),
                "blocks": nn.ModuleList(block() for _ in range(config.n_layers)),
                "ln_f": nn.RMSNorm(width),
                "ff_out": nn.Linear(width, vocabulary, bias=False),
            }
        )
        self.model = _holder(transformer=transformer)
        self.load_state_dict(load_file(folder / "model.safetensors"))

    def get_input_embeddings(self):
        return self.model.transformer.wte

    def get_output_embeddings(self):
        return self.model.transformer.ff_out


def _holder(**modules):
    holder = nn.Module()
    for name, module in modules.items():
        holder.add_module(name, module)
    return holder


@torch.no_grad()
def write_adapter(model, folder, seed=0, save_embedding_layers=False, **options):
    """Adapt `model` as if it had been trained, save the adapter, and return the model as PEFT merges it."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "ff_out"], **options})
    adapted = peft.get_peft_model(model, config)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter += torch.randn_like(parameter) / 8
    adapted.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return adapted.merge_and_unload().eval()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, changes):
    """None removes a tensor."""
    tensors = {name: each.clone() for name, each in (load_file(path) | changes).items() if each is not None}
    save_file(tensors, path, metadata={"format": "pt"})
