import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from batchline.torch import masked

REDUCTIONS = {
    masked.sum: lambda steps: steps.sum(0),
    masked.mean: lambda steps: steps.mean(0),
    masked.max: lambda steps: steps.amax(0),
    masked.last: lambda steps: steps[-1],
}


@st.composite
def batches(draw):
    """Data whose padding, which may be anywhere, holds NaN or an infinity."""
    rows, steps = draw(st.integers(1, 4)), draw(st.integers(0, 5))
    features = draw(st.sampled_from([(), (3,), (2, 2)]))
    flags = draw(st.lists(st.booleans(), min_size=rows * steps, max_size=rows * steps))
    mask = torch.tensor(flags, dtype=torch.bool).reshape(rows, steps)
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    x = torch.randn(rows, steps, *features, generator=generator, dtype=torch.float64)
    x[~mask] = draw(st.sampled_from([torch.nan, torch.inf, -torch.inf]))
    return x.requires_grad_(), mask, draw(st.sampled_from([torch.bool, torch.float32, torch.uint8]))


def assert_same_values_and_gradients(actual, expected, x):
    assert_close(actual, expected)
    weights = torch.arange(1.0, actual.numel() + 1).reshape(actual.shape).double()
    with torch.autograd.set_detect_anomaly(True):  # no NaN on the way either
        ours = torch.autograd.grad(actual, x, weights)
    assert_close(ours, torch.autograd.grad(expected, x, weights))


@pytest.mark.parametrize("operation", REDUCTIONS)
@given(batches())
def test_reductions_equal_those_of_the_unpadded_rows(operation, batch):
    x, mask, dtype = batch
    rows = [row[real] for row, real in zip(x, mask, strict=True)]
    expected = [REDUCTIONS[operation](row) if len(row) else row.sum(0) for row in rows]
    assert_same_values_and_gradients(operation(x, mask.to(dtype)), torch.stack(expected), x)


@given(batches())
def test_softmax_equals_that_of_the_unpadded_rows(batch):
    x, mask, dtype = batch
    expected = torch.zeros_like(x)
    for row, real in enumerate(mask):
        expected[row, real] = x[row, real].softmax(0)
    assert_same_values_and_gradients(masked.softmax(x, mask.to(dtype), dim=1), expected, x)


@given(batches())
def test_reverse_flips_the_real_steps_and_leaves_the_padding(batch):
    x, mask, dtype = batch
    x = x.nan_to_num(7, 8, 9).detach().requires_grad_()
    expected = x.clone()
    for row, real in enumerate(mask):
        expected[row, real] = x[row, real].flip(0)
    assert_same_values_and_gradients(masked.reverse(x, mask.to(dtype)), expected, x)


@given(batches())
def test_loss_is_the_mean_of_the_real_elements(batch):
    x, mask, dtype = batch
    expected = x[mask].mean() if mask.any() else x[mask].sum()
    assert_same_values_and_gradients(masked.loss(x, mask.to(dtype)), expected, x)


def test_losses_with_a_shared_count_add_up_to_the_loss_of_the_whole():
    x, mask = torch.rand(4, 5), masked.from_lengths([5, 1, 0, 3])
    for count in (9, 9.0, mask.sum()):
        parts = [masked.loss(x[rows], mask[rows], count=count) for rows in ([0], [1, 2, 3])]
        assert_close(parts[0] + parts[1], x[mask].mean())
    assert masked.loss(x[2], mask[2], count=0) == 0


def test_a_mask_over_keys_broadcasts_over_heads_and_queries():
    scores, mask = torch.randn(2, 3, 4, 4), masked.from_lengths([4, 2])
    weights = masked.softmax(scores, mask[:, None, None, :])
    assert_close(weights[0], scores[0].softmax(-1))
    assert_close(weights[1, ..., :2], scores[1, ..., :2].softmax(-1))
    assert not weights[1, ..., 2:].any()


def test_reducing_another_axis():
    x, mask = torch.randn(2, 3, 4), masked.from_lengths([3, 1])
    assert_close(masked.mean(x, mask, dim=-1), x.mean(-1) * mask)
    assert_close(masked.max(x, mask, dim=2), x.amax(2) * mask)
    assert_close(masked.mean(x.transpose(0, 1), mask.T, dim=0), masked.mean(x, mask))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_keeps_its_dtype_and_does_not_overflow(dtype):
    x, mask = torch.full((2, 3000), 64, dtype=dtype), masked.from_lengths([2999, 0], 3000)
    for operation in (masked.mean, masked.max, masked.last):
        assert_close(operation(x, mask), torch.tensor([64, 0], dtype=dtype))
    assert_close(masked.loss(x, mask), torch.tensor(64, dtype=dtype))


def test_integers_and_bools():
    x, mask = torch.tensor([[-4, -3, 9], [9, 9, 9]]), masked.from_lengths([2, 0], 3)
    assert_close(masked.sum(x, mask), torch.tensor([-7, 0]))
    assert_close(masked.max(x, mask), torch.tensor([-3, 0]))
    assert_close(masked.mean(x, mask), torch.tensor([-3.5, 0]))
    assert_close(masked.mean(x == -3, mask), torch.tensor([0.5, 0]))
    assert_close(masked.max(x == -3, mask), torch.tensor([True, False]))


def test_from_lengths():
    assert masked.from_lengths(torch.tensor([2, 0])).tolist() == [[True, True], [False, False]]
    assert masked.from_lengths([1], 3).tolist() == [[True, False, False]]
    assert masked.from_lengths([5], 2).tolist() == [[True, True]]
    assert masked.from_lengths([]).shape == (0, 0)
    assert masked.from_lengths([[1, 2]]).tolist() == [[[True, False], [True, True]]]


def test_bad_input():
    x, mask = torch.zeros(2, 3, 4), torch.ones(2, 3)
    with pytest.raises(ValueError, match=r"\(3, 2\) does not match .* \(2, 3, 4\)"):
        masked.mean(x, mask.T)
    with pytest.raises(ValueError, match="leading axes"):
        masked.loss(x.sum(), mask)
    with pytest.raises(ValueError, match=r"\(batch, time\), not \(2,\)"):
        masked.last(x, torch.tensor([3, 1]))
    with pytest.raises(TypeError, match=r"pass \.values and \.mask"):
        masked.sum((x, None, mask), mask)
    with pytest.raises(ValueError, match="one is -1"):
        masked.from_lengths([2, -1])
    with pytest.raises(TypeError, match="must be integers"):
        masked.from_lengths([1.5])
