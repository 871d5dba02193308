"""WINO, ReMDM and Prophet as plain loops over one sequence, with all logits and a dense attention mask.

Each takes a model, a prompt and a job's settings, and returns the canvas after each pass.
"""

import numpy as np
import torch
from acdir_server.networks.layers.rotary import rotary_table
from acdir_server.networks.models.padded import EagerStage

from acdir_server.decoding.schedule import dream_shares
from tests.tiny import MASK


@torch.inference_mode()
def logits_of(model, ids, positions=None, attends=None):
    """Return each row's own logits, without a shift."""
    table = rotary_table(model.config, 512, "cpu")[torch.arange(len(ids)) if positions is None else positions]
    return model.head(EagerStage(model, table).run(ids[None], attends).features)[0]


def with_shadow(model, ids, block):
    """Return the logits that predict each token of `ids`, and the shadow's for the block."""
    length, shift, each = len(ids), model.card.logit_shift, torch.arange(len(block))
    rows = torch.cat((ids, torch.full_like(block, MASK), ids[block - shift]))  # The last part is read under a shift.
    attends = torch.ones(len(rows), len(rows), dtype=torch.bool)
    attends[:length, length:] = attends[:, -len(block) :] = False
    attends[length + each, block] = attends[length + len(block) + each, block] = False
    logits = logits_of(model, rows, torch.cat((torch.arange(length), block, block - shift)), attends)
    return logits[:length].roll(shift, 0), logits[length + shift * len(block) + each]


def best_tokens(logits):
    """Return the likeliest tokens but for the mask, and their probabilities."""
    tokens = logits.index_fill(1, torch.tensor([MASK]), -torch.inf).argmax(-1)
    return tokens, logits.softmax(-1).gather(1, tokens[:, None])[:, 0]


def start(prompt, settings):
    ids = torch.tensor([*prompt, *[MASK] * settings.gen_length])
    return ids, torch.arange(len(prompt), len(ids)).split(settings.block_length)


def wino(model, prompt, settings):
    (ids, blocks), options, canvases = start(prompt, settings), settings.plugin_options, []
    for block in blocks:
        before = 0
        while (is_mask := ids[block] == MASK).any():
            logits, shadow = with_shadow(model, ids, block)
            tokens, confidence = best_tokens(logits[block])
            verified = shadow.softmax(-1).gather(1, ids[block, None])[:, 0]
            most = min(max(int(0.7 * int(is_mask.sum())), 5), 20)
            ranked = [at for at in confidence.argsort(descending=True).tolist() if is_mask[at]]
            drafted = [at for at in ranked if confidence[at] > options["draft_threshold"]][:most] or ranked[:1]
            doubted = [at for at in verified.argsort().tolist() if verified[at] < options["verify_threshold"]]
            doubted = [at for at in doubted if not is_mask[at]][: before - 1] if len(drafted) > 1 else []
            ids[block[drafted]], ids[block[doubted]], before = tokens[drafted], MASK, len(drafted)
            canvases.append(ids[len(prompt) :].tolist())
    return canvases


def remdm(model, prompt, settings):
    (ids, blocks), options, shift = start(prompt, settings), settings.plugin_options, model.card.logit_shift
    random, canvases = np.random.default_rng(settings.seed), []
    for block in blocks:
        times = np.linspace(1, 0, settings.block_steps * len(block) // settings.block_length + 1)
        for alpha_t, alpha_s in zip(1 - times[:-1], 1 - times[1:], strict=True):
            bound = min(1, (1 - alpha_s) / max(alpha_t, 1e-12))
            sigma = {"cap": min(options["eta"], bound), "rescale": options["eta"] * bound}[options["sigma"]]
            stays_masked = (1 - alpha_s - sigma * alpha_t) / (1 - alpha_t)
            tokens, _ = best_tokens(logits_of(model, ids)[block - shift])
            for position, token, chance in zip(block, tokens, random.random(len(block)), strict=True):
                if ids[position] == MASK:
                    ids[position] = token if chance < 1 - stays_masked else MASK
                elif chance < sigma:
                    ids[position] = MASK
            canvases.append(ids[len(prompt) :].tolist())
    return canvases


def prophet(model, prompt, settings):
    """For one token a step, or on Dream its schedule of as many steps."""
    (ids, blocks), options, shift = start(prompt, settings), settings.plugin_options, model.card.logit_shift
    answer = len(prompt) + options["answer_start"] % settings.gen_length + torch.arange(options["answer_length"])
    shares = [dream_shares(len(block), len(block)) if shift else [1] * len(block) for block in blocks]
    canvases = []
    for block, own_shares in zip(blocks, shares, strict=True):
        for share in own_shares:
            logits = logits_of(model, ids).roll(shift, 0)
            tokens, confidence = best_tokens(logits)
            first, second = logits[answer].index_fill(1, torch.tensor([MASK]), -torch.inf).topk(2).values.T
            progress, (early, middle, late) = (len(canvases) + 1) / sum(map(len, shares)), options["gaps"]
            if (first - second).mean() >= (early if progress < 0.33 else middle if progress < 0.67 else late):
                return [*canvases, torch.where(ids == MASK, tokens, ids)[len(prompt) :].tolist()]
            chosen = block[confidence[block].masked_fill(ids[block] != MASK, -1).topk(share).indices]
            ids[chosen] = tokens[chosen]
            canvases.append(ids[len(prompt) :].tolist())
    return canvases
