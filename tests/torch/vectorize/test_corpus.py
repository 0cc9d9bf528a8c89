"""Every class in the corpus gives torch's batches, and nearly all pure ones are vectorised."""

import numpy as np
import pytest

from batchline.torch.vectorize import Declined, vectorize
from tests.helpers import generator_states
from tests.torch.vectorize import corpus
from tests.torch.vectorize.checks import check, per_sample, tensors_in, trusted

DECLINED = {
    corpus.ShuffledLabels: "by label",
    corpus.Centred: r"\.mean\(\)",
    corpus.Logarithm: r"\.abs\(\)",
    corpus.OneHot: "one_hot",
    corpus.ByValue: "branches on a value",
}
VECTORISED = [kind for kind in corpus.PURE if kind not in DECLINED]


def named(kind):
    return kind.__name__


def test_most_pure_classes_are_vectorised():
    def is_vectorised(kind):
        try:
            return bool(trusted(kind()))
        except Declined:
            return False

    assert len(corpus.PURE) >= 60
    assert np.mean([is_vectorised(kind) for kind in corpus.PURE]) >= 0.85


@pytest.mark.parametrize("kind", VECTORISED, ids=named)
def test_batches_are_torchs(kind):
    data = kind()
    take = trusted(data)
    order = np.random.default_rng(0).permutation(corpus.N).tolist()
    for indices in (order[:32], order[32:], [7], [3, 3, 3]):
        check(take, data, indices)


@pytest.mark.parametrize("kind", VECTORISED, ids=named)
def test_a_batch_shares_memory_with_nothing(kind):
    data, indices = kind(), np.array([4, 5, 6])
    take = trusted(data)
    tensors = tensors_in(take(indices))
    for tensor, expected in zip(tensors, tensors_in(per_sample(kind(), [4, 5, 6])), strict=True):
        assert tensor.equal(expected)  # though those before it have been overwritten
        tensor.fill_(1)
    assert indices.tolist() == [4, 5, 6]
    check(take, kind(), [4, 5, 6])


@pytest.mark.parametrize("kind", DECLINED, ids=named)
def test_a_refusal_gives_its_reason_and_place(kind):
    with pytest.raises(Declined, match=rf"{DECLINED[kind]}.*corpus\.py, line \d+"):
        vectorize(kind())


@pytest.mark.parametrize("kind", corpus.IMPURE, ids=named)
def test_impure_classes_are_declined_without_being_run(kind):
    data, untouched, states = kind(), kind(), generator_states()
    with pytest.raises(Declined, match=r"corpus\.py, line \d+"):
        vectorize(data)
    assert generator_states() == states
    assert np.array_equal(data.x, untouched.x) and data.xt.equal(untouched.xt)
    assert data.records[0]["label"] == untouched.records[0]["label"]
    assert not any(getattr(data, name, None) for name in ("calls", "seen", "cache"))
