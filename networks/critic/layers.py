"""The transformer layer and the position bias that the critic's networks share."""

import torch
from torch import Tensor, nn
from torch.nn import functional

IMPOSSIBLE = -100.0  # A finite logit, so that gradients stay free of NaN.
# Each head role is a position bias (offset, slope), cycled: previous token, next token, nearby tokens, all tokens.
_ROLES = ((-1, 1.5), (1, 1.5), (0, 0.25), (0, 0.0))


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, states: Tensor, bias: Tensor, dropout: float = 0.0) -> Tensor:
        queries, keys, values = self.qkv(states).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(queries, keys, values, attn_mask=bias)
        attended = states + self.out(mixed.transpose(1, 2).flatten(2))
        output = attended + self.mlp(attended)
        return states + functional.dropout(output - states, dropout) if dropout else output


def head_roles(heads: int) -> Tensor:
    return torch.tensor([_ROLES[head % len(_ROLES)] for head in range(heads)]).T[..., None, None].contiguous()


def position_bias(roles: Tensor, width: int) -> Tensor:
    """Return [heads, width, width]: each head's attention bias, falling linearly with distance from its offset."""
    places, (offsets, slopes) = torch.arange(width, device=roles.device), roles
    return (places - places[:, None] - offsets).abs() * -slopes
