"""The drafter's objective: from a reply's token and masks, predict what the frozen model writes next."""

from dataclasses import dataclass

import torch
from torch import Tensor

from acdir_server.training.actor.examples import Examples
from acdir_server.training.actor.lora import Updates
from acdir_server.training.actor.network import Context, Network
from acdir_server.training.actor.objective import Predictions, rows_at_once

_BLOCK_TOKENS = 192  # Of one example in a step. Its blocks share one pass of the frozen model.
_TEACHER_TEMPERATURE, _TEACHER_TOKENS = 1 / 3, 4
_LEAST_SURVIVAL = 0.5  # Of a draft at each position, in the loss weights. Late positions would otherwise never learn.


@dataclass(frozen=True)
class DrafterObjective:
    """The LoRA acts on blocks only, which attend to the frozen model's keys, as in `self_speculation`."""

    mask: int
    gen_length: int
    block_length: int
    logit_shift: int  # Of a block's logits. With 0, the block's first row drafts nothing.

    def tokens(self, longest: int) -> tuple[int, int]:
        return self._blocks * self.block_length, longest

    def predict(self, network: Network, updates: Updates, batch: Examples, generator: torch.Generator) -> Predictions:
        reply_lengths = (batch.lengths - batch.prompt_lengths)[:, None]
        # One block starts in each equal part of the reply. Places count from the reply's first token.
        shares = (torch.arange(self._blocks) + torch.rand(len(batch), self._blocks, generator=generator)) / self._blocks
        anchors = (shares * (reply_lengths - 1)).long()
        drafted = anchors[..., None] + torch.arange(1, self.block_length + self.logit_shift)
        longest = int(reply_lengths.max())
        teacher_rows = torch.minimum(torch.arange(longest), reply_lengths - 1) + batch.prompt_lengths[:, None] - 1
        teacher_places = drafted.clamp(max=longest - 1) + longest * torch.arange(len(batch))[:, None, None]

        ids = network.upload(batch.padded(self.mask))
        with torch.no_grad():
            frozen, context = network.causal(ids, {})
            frozen = frozen.take_along_dim(network.upload(teacher_rows)[..., None], dim=1).flatten(0, 1)
            best = [network.logits(part).topk(_TEACHER_TOKENS) for part in frozen.split(rows_at_once(network, frozen))]
        places = network.upload(teacher_places.flatten(0, 1))
        tokens = torch.cat([each.indices for each in best])[places]
        chances = (torch.cat([each.values for each in best]).float() / _TEACHER_TEMPERATURE).softmax(-1)[places]
        in_reply = network.upload((drafted < reply_lengths[..., None]).flatten(0, 1))

        def score(logprobs: Tensor, part: slice) -> tuple[Tensor, Tensor]:
            """Weight each position by the accepted length that depends on it."""
            own = logprobs.gather(-1, tokens[part])
            survival = _LEAST_SURVIVAL + (1 - _LEAST_SURVIVAL) * own[..., 0].detach().exp()
            accepted = survival.cumprod(-1) * in_reply[part]
            return -(own * chances[part]).sum(-1), accepted.flip(-1).cumsum(-1).flip(-1)

        starts = network.upload(anchors + batch.prompt_lengths[:, None])
        return Predictions(self._draft(network, updates, ids, starts, context).flatten(0, 1), score)

    @torch.no_grad()
    def count_cycles(self, network: Network, updates: Updates, batch: Examples) -> tuple[int, int]:
        """Return the tokens and the cycles with which greedy self-speculation would write the batch's replies."""
        ids = network.upload(batch.padded(self.mask))
        starts, lasts = network.upload(batch.prompt_lengths)[:, None], network.upload(batch.lengths - 1)[:, None]
        ahead = torch.arange(1, self.block_length + self.logit_shift, device=network.device)
        context, cycles = network.causal(ids, {})[1], 0
        while unfinished := int((starts < lasts).sum()):
            drafts = network.logits(self._draft(network, updates, ids, starts, context)[:, 0]).argmax(-1)
            is_right = drafts == ids.gather(1, torch.minimum(starts + ahead, lasts))
            starts = torch.minimum(starts + is_right.cumprod(1).sum(1, keepdim=True) + 1, lasts)
            cycles += unfinished
        return int((batch.lengths - batch.prompt_lengths - 1).sum()), cycles

    @property
    def _blocks(self) -> int:
        return max(min(_BLOCK_TOKENS, 2 * self.gen_length) // self.block_length, 1)

    def _draft(self, network: Network, updates: Updates, ids: Tensor, starts: Tensor, context: Context) -> Tensor:
        """Return the features that predict the tokens after each of `starts`, [rows, blocks, drafts, width]."""
        blocks = ids.new_full((*starts.shape, self.block_length), self.mask)
        blocks[..., 0] = ids.gather(1, starts)
        return network.blocks(blocks, starts, context, updates)[:, :, 1 - self.logit_shift :]
