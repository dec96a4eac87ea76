"""Every way that attention is lowered, with gradients."""

import pytest
import torch
import torch.nn.functional as F
from helpers import check_shapes, strictly
from xla_backend.testing import assert_matches_eager

ATTENTION = {
    "plain": (7, 9, 4, False, None),
    "causal, more keys": (7, 9, 4, True, None),
    "causal, more queries": (9, 7, 4, True, None),
    "grouped with a mask": (5, 9, 2, False, (2, 1, 5, 9)),
    "mask for each head": (1, 9, 2, False, (1, 4, 1, 9)),
    "grouped and causal": (5, 9, 2, True, None),
    "grouped with a mask for each key": (5, 9, 2, False, (2, 1, 1, 9)),
    "many grouped queries": (70, 80, 2, False, (2, 4, 70, 80)),
    "causal blocks": (1100, 1100, 2, True, None),
    "masked blocks": (768, 600, 4, False, (768, 600)),
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", ATTENTION)
def test_attention(name, grad):
    queries, keys, key_heads, causal, mask_shape = ATTENTION[name]
    mask = None
    if mask_shape:
        mask = torch.rand(mask_shape) > 0.3
        mask.view(-1, keys)[0] = False

    def attend(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=0.7, enable_gqa=True)

    check_shapes(attend, (2, 4, queries, 8), (2, key_heads, keys, 8), (2, key_heads, keys, 8), grad=grad)


@pytest.mark.parametrize("shape", [(2, 1, 1, 9), (1, 4, 1, 9), (1, 1, 7, 1)])
def test_attention_with_an_expanded_mask(shape):
    def attend(query, key, mask):
        return F.scaled_dot_product_attention(query, key, key, mask.expand(2, 4, 7, 9), enable_gqa=True)

    check_shapes(attend, (2, 4, 7, 8), (2, 2, 9, 8), shape, grad=False)


@pytest.mark.parametrize("length", [40, 400, 600])
def test_a_nan_in_a_key_reaches_only_the_queries_that_see_it(length):
    query, key = torch.randn(2, 1, 4, length, 8)
    key[0, 1, 5, 2] = torch.nan
    assert_matches_eager(lambda q, k: F.scaled_dot_product_attention(q, k, q, is_causal=True), [[query, key]])


@pytest.mark.parametrize("dynamic", [False, True])
def test_attention_on_keys_that_the_model_repeats(dynamic):
    def attend(query, key, value):
        key, value = (x[:, :, None, :, :].expand(-1, -1, 3, -1, -1).reshape(2, 6, -1, 8) for x in (key, value))
        return F.scaled_dot_product_attention(query, key, value)

    check_shapes(attend, (2, 6, 3, 8), (2, 2, 7, 8), (2, 2, 7, 8), dynamic=dynamic)


@pytest.mark.parametrize(
    "write",
    [
        lambda x, at, row: x.index_copy_(2, at, row),
        lambda x, at, row: x.__setitem__((slice(None), slice(None), at), row),
    ],
)
def test_decoding_reads_the_row_just_written_and_not_the_one_replaced(write):
    def decode(query, key, value, keys, values, position):
        write(keys, position, key)
        write(values, position, value)
        return F.scaled_dot_product_attention(
            query, keys, values, (torch.arange(300) <= position)[None], enable_gqa=True
        )

    def arguments(position, replaced):
        caches = [torch.randn(2, 2, 300, 8).index_fill(2, torch.tensor(position), replaced) for _ in range(2)]
        return [*(torch.randn(2, heads, 1, 8) for heads in (6, 2, 2)), *caches, torch.tensor([position])]

    assert_matches_eager(decode, [arguments(0, 5.0), arguments(299, 5.0), arguments(7, torch.nan)])


def test_gradients_in_float64_keep_all_their_digits():
    arguments = [torch.randn(2, 2, 24, 8, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    assert_matches_eager(lambda *args: F.scaled_dot_product_attention(*args), [arguments], rtol=0, atol=1e-12)


@pytest.mark.parametrize("shape", [(5, 7), (2, 1, 5, 7), (3, 5, 7)])
def test_masks_of_either_kind_and_a_row_that_sees_nothing(shape, device):
    def attend(q, k, mask):
        bias = torch.where(mask, 0.5, -torch.inf)
        return [F.scaled_dot_product_attention(q, k, k, each) for each in (mask, bias)]

    mask = torch.rand(shape) > 0.3
    mask[..., 1, :] = False
    assert_matches_eager(attend, [[torch.randn(2, 3, 5, 8), torch.randn(2, 3, 7, 8), mask]], device=device)


@torch.no_grad()
@pytest.mark.parametrize("length", [512, 600])
def test_decoding_reads_a_static_cache_as_far_as_it_is_filled(length):
    def step(query, row, keys, values, at):
        keys.index_copy_(2, at, row), values.index_copy_(2, at, row * 2)
        shown = (torch.arange(length) <= at) & (torch.arange(length) >= torch.tensor([0, 130])[:, None, None, None])
        return F.scaled_dot_product_attention(query, keys, values, shown, enable_gqa=True)

    compiled, caches = strictly(step), [torch.randn(2, 2, length, 16) for _ in range(2)]
    for position in (0, 127, 128, 300, length - 1):
        args = torch.randn(2, 4, 1, 16), torch.randn(2, 2, 1, 16), *caches, torch.tensor([position])
        torch.testing.assert_close(compiled(*args), step(*args))
    expected = step(*args[:4], torch.tensor([200]))
    caches[0][:, :, 256:] = caches[1][:, :, 256:] = torch.nan
    torch.testing.assert_close(compiled(*args[:4], torch.tensor([200])), expected)


@pytest.mark.parametrize(("length", "place"), [(512, 449), (1100, 300), (1100, 900), (1100, 1090)])
def test_a_later_value_that_is_not_finite_reaches_as_far_back_as_in_eager(length, place):
    def causal(query, value):
        return F.scaled_dot_product_attention(query, query, value, is_causal=True)

    query, value = torch.randn(2, 1, 2, length, 8) / 2
    value[0, 1, place, 3], value[0, 0, place, 5] = torch.inf, torch.nan
    torch.testing.assert_close(strictly(causal)(query, value), causal(query, value), equal_nan=True)
