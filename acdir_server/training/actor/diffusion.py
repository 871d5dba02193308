"""The masked-diffusion objectives, one for each kind of attention.

Masks are drawn on the host, so that the positions with a loss are known without waiting for the device.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from acdir_server.training.actor.examples import Examples
from acdir_server.training.actor.lora import Updates
from acdir_server.training.actor.network import Network
from acdir_server.training.actor.objective import Predictions

_LEAST_RATE = 0.1  # A masked token's loss is divided by its mask rate, so lower rates would mostly add variance.
_BLOCK_LOSS_BESIDE_NEXT_TOKEN = 0.3  # As in Nemotron's training.


@dataclass(frozen=True)
class CanvasObjective:
    """For bidirectional attention. A reply is padded with eos to the end of its canvas.

    Half of the examples are masked anywhere. The others look as in block-wise decoding: earlier blocks are whole, later
    blocks are all masks, and only the open block has a loss.
    """

    mask: int
    eos: int
    gen_length: int
    block_length: int
    logit_shift: int

    def tokens(self, longest: int) -> tuple[int, int]:
        return longest + self.gen_length, 0

    def predict(self, network: Network, updates: Updates, batch: Examples, generator: torch.Generator) -> Predictions:
        lengths = batch.prompt_lengths + self.gen_length
        ids = batch.padded(self.eos, int(lengths.max()))
        places = torch.arange(ids.shape[1]) - batch.prompt_lengths[:, None]
        in_canvas = (places >= 0) & (places < self.gen_length)
        kind, point = torch.rand(2, len(batch), 1, generator=generator)
        open_block = (point * (batch.lengths - batch.prompt_lengths)[:, None]).long() // self.block_length
        blocks_ahead = (places // self.block_length - open_block) * (kind < 0.5)
        weights = _draw_masks((in_canvas & (blocks_ahead == 0))[:, None], generator)[:, 0]
        noisy = ids.masked_fill((weights > 0) | (in_canvas & (blocks_ahead > 0)), self.mask)
        features = network.bidirectional(network.upload(noisy), network.upload(lengths), updates)
        return _cross_entropy(network, (features, ids, weights, self.logit_shift))


@dataclass(frozen=True)
class BlockObjective:
    """For block-causal attention: a masked copy of each block of the reply sees itself and the clean text before it.

    With `is_seeded`, as in Nemotron, the clean text is causal and has a next-token loss too. Blocks then count from the
    prompt's end, and keep their first token.
    """

    mask: int
    eos: int
    gen_length: int
    block_length: int
    is_seeded: bool

    def tokens(self, longest: int) -> tuple[int, int]:
        return longest + self.gen_length + 3 * self.block_length, 0

    def predict(self, network: Network, updates: Updates, batch: Examples, generator: torch.Generator) -> Predictions:
        size, prompt_lengths = self.block_length, batch.prompt_lengths
        firsts = prompt_lengths if self.is_seeded else prompt_lengths - prompt_lengths % size
        starts = firsts[:, None] + torch.arange(0, int((batch.lengths - firsts).max()), size)
        ids, places = batch.padded(self.eos, int(starts.max()) + size), starts[..., None] + torch.arange(size)
        targets = ids.gather(1, places.flatten(1)).view_as(places)
        is_open = (places >= prompt_lengths[:, None, None]) & (starts < batch.lengths[:, None])[..., None]
        is_open[..., 0] &= not self.is_seeded
        weights = _draw_masks(is_open, generator)
        clean, context = network.causal(network.upload(ids), updates, 1 if self.is_seeded else size)
        noisy = network.upload(targets.masked_fill(weights > 0, self.mask))
        features = network.blocks(noisy, network.upload(starts), context, updates)
        if not self.is_seeded:
            return _cross_entropy(network, (features, targets, weights, 0))
        columns = torch.arange(ids.shape[1])
        in_reply = (columns >= prompt_lengths[:, None]) & (columns < batch.lengths[:, None])
        block_loss = (features, targets, _BLOCK_LOSS_BESIDE_NEXT_TOKEN * weights, 0)
        return _cross_entropy(network, block_loss, (clean, ids, in_reply.float(), 1))


def _draw_masks(is_open: Tensor, generator: torch.Generator) -> Tensor:
    """Mask [rows, parts, length] open positions at a random rate for each part, and at least one in each row.

    Return the loss weights: one over the rate where a position is masked, and otherwise 0.
    """
    rates = torch.empty(*is_open.shape[:2], 1).uniform_(_LEAST_RATE, 1, generator=generator)
    noise = torch.rand(is_open.shape, generator=generator).masked_fill(~is_open, 2)
    return ((noise < rates) | (noise == noise.amin((1, 2), keepdim=True))) / rates


def _cross_entropy(network: Network, *parts: tuple[Tensor, Tensor, Tensor, int]) -> Predictions:
    """Select the positions with a weight. A part has features, the true tokens, their weights and the logits' shift."""
    selected = []
    for features, ids, weights, shift in parts:
        places = weights.flatten().nonzero()[:, 0]
        rows = features.flatten(0, -2).index_select(0, network.upload(places - shift))
        selected.append((rows, network.upload(ids.flatten()[places]), network.upload(weights.flatten()[places])))
    features, targets, weights = map(torch.cat, zip(*selected, strict=True))
    return Predictions(features, lambda logprobs, part: (-logprobs.gather(1, targets[part, None])[:, 0], weights[part]))
