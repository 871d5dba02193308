"""Sampling in plain PyTorch, which is the reference for the fused kernels."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

DISTRIBUTION_SIZE = 6


@dataclass(frozen=True)
class Draw:
    """The sampling parameters for some rows of logits. The tensors are [rows]."""

    temperature: Tensor
    key: Tensor  # int32; the row's noise depends on this and the column alone.
    floor: Tensor  # Logits below this are not sampled.
    ends_last: Tensor  # If nonzero, end tokens are left out of the confidence softmax, and get confidence 0.
    current: Tensor  # The token now at the row's position.
    mask_id: int  # -1 if the model has none. As a slice of columns, that is empty.
    end_ids: Sequence[int]
    sampled: bool  # Whether any temperature is above 0.

    @property
    def deferred_ids(self) -> list[int]:
        """Return the end tokens that `ends_last` applies to: the first four, which is what the fused kernel takes."""
        return list(dict.fromkeys(self.end_ids))[:4]


def _hash(bits: Tensor) -> Tensor:
    """Chris Wellons's public-domain 32-bit hash, lowbias32, on int64."""
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D & 0xFFFFFFFF
    bits = (bits ^ (bits >> 15)) * 0x846CA68B & 0xFFFFFFFF
    return bits ^ (bits >> 16)


def gumbel_noise(keys: Tensor, columns: int) -> Tensor:
    """Return [rows, columns] of Gumbel noise that depends on each row's key and the column alone."""
    bits = _hash(_hash(torch.arange(columns, device=keys.device)) ^ (keys.long()[:, None] & 0xFFFFFFFF))
    return (((bits >> 9) + 0.5) / 2**23).log().neg().log().neg()


class PlainSampling:
    logits_at_once = 2**24  # Bounds memory, since `choose` makes several copies of the logits.

    def rows_at_once(self, vocab_size: int) -> int:
        """Return the most rows to pass to `choose` in one call."""
        return max(self.logits_at_once // vocab_size // 16, 1) * 16

    def restrict(self, logits: Tensor, places: Tensor, allowed: Tensor) -> None:
        """Set logits to -inf where the bit in `allowed[places[row]]` is 0. A place of 0 leaves the row as it is."""
        columns = torch.arange(logits.shape[1], device=logits.device)
        bits = allowed[places][:, columns // 32] >> (columns % 32).int() & 1
        logits.masked_fill_((bits == 0) & (places != 0)[:, None], -torch.inf)

    def sampling_floor(self, logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, mask_id: int) -> Tensor:
        """Return each row's lowest logit that passes `top_k` and then `top_p`. Ties with that logit are kept."""
        ranked = logits.to(torch.float32, copy=True)
        ranked[:, mask_id : mask_id + 1] = -torch.inf
        ranked = ranked.sort(descending=True).values
        last = ranked.shape[1] - 1
        floor = ranked.gather(1, torch.where(top_k > 0, top_k - 1, last).clamp(max=last).long()[:, None])
        weights = ((ranked - ranked[:, :1]) / temperature.clamp(min=1e-6)[:, None]).exp_()
        mass = weights.masked_fill_(ranked < floor, 0).cumsum(-1)
        nucleus = ranked.gather(1, (mass < top_p[:, None] * mass[:, -1:]).sum(-1, keepdim=True).clamp(max=last))
        return torch.where(top_p < 1, nucleus[:, 0], floor[:, 0]).masked_fill(temperature == 0, -torch.inf)

    def choose(self, logits: Tensor, draw: Draw) -> Tensor:
        """Return float32 [rows, 4]: the token, its confidence and log-probability, and the probability of `current`.

        The mask is never chosen, but it counts in every softmax. A row with NaN or infinite logits has a
        log-probability that is not finite.
        """
        logits = logits.float()
        if draw.sampled:
            ranked = logits + draw.temperature[:, None] * gumbel_noise(draw.key, logits.shape[1])
            ranked.masked_fill_(logits < draw.floor[:, None], -torch.inf)
        else:
            ranked = logits.clone()
        ranked[:, draw.mask_id : draw.mask_id + 1] = -torch.inf
        token = ranked.argmax(-1)
        chosen, current = logits.gather(1, torch.stack((token, draw.current.long()), dim=1)).unbind(1)

        ordinary = ranked.copy_(logits)
        for end_id in draw.deferred_ids:
            ordinary[:, end_id] = -torch.inf
        total = without_ends = ordinary.logsumexp(-1)
        among_ordinary = (chosen - without_ends).exp()
        for end_id in set(draw.deferred_ids):
            total = torch.logaddexp(total, logits[:, end_id])
            among_ordinary = among_ordinary.masked_fill(token == end_id, 0)
        confidence = torch.where(draw.ends_last != 0, among_ordinary, (chosen - total).exp())
        return torch.stack((token.float(), confidence, chosen - total, (current - total).exp()), dim=1)

    def distribution(self, logits: Tensor, draw: Draw, chosen: Tensor) -> Tensor:
        """Return float32 [rows, DISTRIBUTION_SIZE] for the softmax from `floor` up, at `temperature` (1 if 0).

        The columns are the probability of `chosen`, the entropy, the likeliest token's probability, the second
        likeliest token and its probability, and the log-probability of `current`. The mask is neither of the likeliest.
        """
        logits = logits.float()
        scaled = logits / torch.where(draw.temperature > 0, draw.temperature.clamp(min=1e-6), 1)[:, None]
        logprobs = scaled.masked_fill_(logits < draw.floor[:, None], -torch.inf).log_softmax(-1)
        own, current = logprobs.gather(1, torch.stack((chosen, draw.current), dim=1).long()).unbind(1)
        entropy = -(logprobs.exp() * logprobs.clamp(min=-1e30)).sum(-1)
        logprobs[:, draw.mask_id : draw.mask_id + 1] = -torch.inf
        top, first = logprobs.max(-1, keepdim=True)
        second, runner_up = logprobs.scatter_(1, first, -torch.inf).max(-1)
        return torch.stack((own.exp(), entropy, top[:, 0].exp(), runner_up.float(), second.exp(), current), dim=1)

    def cap_logits(self, logits: Tensor, cap: float) -> Tensor:
        """Return `cap * tanh(logits / cap)` in float32."""
        return (logits.float() / cap).tanh_().mul_(cap)

    def draw_tempered(self, logits: Tensor, temperature: Tensor, key: Tensor) -> Tensor:
        """Sample float32 logits at temperatures above 0, with no token ruled out.

        Returns [rows, 5]: the token, its log-probability before the temperature, the entropy after it, the highest
        logit, and the sum of the tempered softmax with that logit's term as 1.
        """
        peak = logits.amax(-1, keepdim=True)
        tempered = (logits - peak) / temperature[:, None]
        token = gumbel_noise(key, logits.shape[1]).add_(tempered).argmax(-1, keepdim=True)
        logprob = logits.gather(1, token)[:, 0] - logits.logsumexp(-1)
        total = tempered.exp_().sum(-1)
        entropy = torch.special.entr(tempered.div_(total[:, None])).sum(-1)
        return torch.stack((token[:, 0].float(), logprob, entropy, peak[:, 0], total), dim=1)

    def tempered_softmax(self, logits: Tensor, temperature: Tensor, drawn: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the distribution that `draw_tempered` sampled. `drawn` is its result."""
        return (logits - drawn[:, 3:4]).div_(temperature[:, None]).exp_().div_(drawn[:, 4:]).to(dtype)
