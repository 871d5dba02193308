"""Masked attention over a cache as large as DiffusionGemma's on an 80 GB card."""

import pytest
import torch
from acdir_server.networks.forward_batch import AttentionLayout, Span
from acdir_server.networks.kernels import plain
from acdir_server.networks.kv_cache import KVCache

HEADS, HEAD_SIZE, ROWS = 8, 256, 40


def attend_in(cache_slots, like):
    """Return one causal span's attention in the last of two layers."""
    cache, generator = KVCache(64, cache_slots, 2, HEADS, HEAD_SIZE, like), torch.Generator().manual_seed(0)
    queries, keys, values = torch.randn(3, HEADS, ROWS, HEAD_SIZE, generator=generator).to(like)
    places = cache.places(torch.arange(64, 64 + ROWS, device=like.device), 1)
    cache.keys.index_copy_(1, places, keys)
    cache.values.index_copy_(1, places, values)
    limits = torch.arange(1, ROWS + 1, device=like.device)
    layout = AttentionLayout.of([Span(0, ROWS, 0, ROWS, [64])], like.device, limits)
    return plain.PlainKernels().attend(queries.transpose(0, 1).flatten(1).contiguous(), layout, cache, 1)


def test_attention_gets_no_view_that_32_bits_cannot_address(monkeypatch):
    expected, strides, attention = attend_in(64, torch.ones(1)), [], plain.functional.scaled_dot_product_attention

    def recorded(query, key, value, **options):
        strides.extend((key.stride(1), value.stride(1)))
        return attention(query, key, value, **options)

    monkeypatch.setattr(plain, "_ADDRESSABLE_ELEMENTS", 2**18)
    monkeypatch.setattr(plain.functional, "scaled_dot_product_attention", recorded)
    torch.testing.assert_close(attend_in(64, torch.ones(1)), expected)
    assert strides == [ROWS * HEAD_SIZE] * 2


@pytest.mark.gpu
def test_a_cache_of_over_four_billion_elements_gives_the_same_attention():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    like = torch.ones(1, dtype=torch.bfloat16, device="cuda")
    in_large = attend_in(1_280_000, like)
    torch.cuda.empty_cache()
    torch.testing.assert_close(in_large, attend_in(64, like), atol=0.02, rtol=0.02)
