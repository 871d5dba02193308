"""The sampler in its plainest form: one sequence, all logits, and caches as lists of tensors."""

import math

import torch
from acdir_server.networks.kernels.plain import PlainKernels
from acdir_server.networks.layers.rotary import rotary_table, rotate

from tests.padded import padded_forward
from tests.tiny import EOS, EOT, MASK


class Forward:
    """Runs tokens [start, stop), which replace their own stored keys and values and attend to all that are stored."""

    def __init__(self, model):
        self.model, self.stored = model, {}
        self.table = rotary_table(model.config, 512, "cpu")

    def __call__(self, ids, start, stop):
        self.fed, self.length = slice(start, stop), len(ids)
        model, kernels = self.model, PlainKernels()
        residual, update = model.wte(ids[self.fed]), None
        for layer, block in enumerate(model.blocks):
            residual, qkv = block.begin(residual, update, kernels)
            residual, update = block.end(residual, self.attend(layer, self.store(layer, qkv)), kernels)
        logits = torch.zeros(len(ids), model.config.embedding_size)
        logits[self.fed] = model.head(kernels.add_norm_rows(residual, update, model.ln_f, model.config.rms_norm_eps)[1])
        return logits

    def store(self, layer, qkv):
        queries, keys, values = qkv.unflatten(-1, (3, self.model.config.n_heads, -1)).unbind(1)
        stored = self.stored.setdefault((layer, self.length), torch.zeros(2, self.length, *keys.shape[1:]))
        stored[:, self.fed] = torch.stack((rotate(keys, self.table[self.fed]), values))
        return rotate(queries, self.table[self.fed])

    def attend(self, layer, queries):
        keys, values = self.stored[layer, self.length]
        weights = (torch.einsum("qhd,khd->hqk", queries, keys) / math.sqrt(keys.shape[-1])).softmax(-1)
        return torch.einsum("hqk,khd->qhd", weights, values).flatten(1)


def naive_canvas(model, prompt, settings, suffix=()):
    """The whole canvas, greedily. `settings` are a job's."""
    first, last = len(prompt), len(prompt) + settings.gen_length
    ids = torch.tensor([*prompt, *[MASK] * settings.gen_length, *suffix])
    in_canvas = (torch.arange(len(ids)) >= first) & (torch.arange(len(ids)) < last)
    guided, unguided, mode = Forward(model), Forward(model), settings.llada_fast_mode
    for low in range(first, last, settings.block_length):
        high = min(low + settings.block_length, last)
        steps, step = math.ceil(settings.block_steps * (high - low) / settings.block_length), 0
        while (masks := (ids[low:high] == MASK).nonzero()[:, 0] + low).numel():
            seen = high if mode == "truncate_future" else len(ids)
            fed = {"block_cache": (low, seen), "dual_cache": (low, high)}.get(mode if step else None, (0, seen))
            block, every = (low - first) // settings.block_length, settings.cache_refresh_blocks
            if step == 0 and mode.endswith("_cache") and (block % every if every else block):
                beside = min(high + settings.block_length, seen) if mode == "dual_cache" else seen
                fed = (low - settings.block_length, beside)
            logits = guided(ids[:seen], *fed)[masks]
            if settings.cfg_scale:
                other = unguided(torch.where(in_canvas, ids, MASK)[:seen], *fed)[masks]
                logits = other + (settings.cfg_scale + 1) * (logits - other)
            if settings.logits_eos_inf:
                logits[:, EOS] = -math.inf
            tokens = logits.index_fill(1, torch.tensor([MASK]), -math.inf).argmax(-1)
            if settings.confidence_eos_eot_inf:
                logits[:, [EOS, EOT]] = -math.inf
            confidence = logits.softmax(-1).gather(1, tokens[:, None])[:, 0]
            count = (high - low) // steps + (step < (high - low) % steps)
            if settings.unmask_policy == "threshold":
                count = max(1, int((confidence >= settings.confidence_threshold).sum()))
            best = confidence.argsort(descending=True, stable=True)[:count]
            ids[masks[best]] = tokens[best]
            step += 1
    return ids[first:last].tolist()


def uncached_logits(engine, ids, block_length):
    """Row p predicts position p, in any family, from one plain forward pass over all the ids."""
    card, model = engine.config.card, engine.models.actor
    with torch.inference_mode():
        if not card.supports_cache:  # A masked LM.
            return model.model(torch.tensor([ids])).logits[0]
        reading = padded_forward(model, torch.tensor([ids]), block_length=block_length if card.block_causal else None)
        return model.head(reading.features)[0].roll(card.logit_shift, 0)


def canvases(result):
    """Each record of a trace, with the canvas that its pass saw."""
    canvas = [MASK] * result.trace[0]["canvas"]["length"]
    for record in result.trace:
        for entry in record["commits"]:
            if "restored_from_pass" in entry:
                canvas[entry["position"]] = entry["token_id"]
        yield record, list(canvas)
        for position in record.get("rejected", []):
            canvas[position] = MASK
        for entry in record["commits"] + record.get("edits", []):
            canvas[entry["position"]] = entry["token_id"]
        for position in [entry["position"] for entry in record["remasks"]] + record.get("reopened", []):
            canvas[position] = MASK
