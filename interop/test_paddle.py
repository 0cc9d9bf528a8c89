"""batchline beside the real PaddlePaddle. `make interop` runs these."""

import random
import sys
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

import batchline as bl
from batchline import readers
from batchline.numpy import DataLoader

PADDLE = SimpleNamespace(**vars(paddle.reader), batch=paddle.batch)


def upto(size):
    return lambda: iter(range(size))


def pairs(size):
    return lambda: ((number, [number]) for number in range(size))


PIPELINES = {
    "batch": lambda r, n: r.batch(upto(n), 4),
    "batch, dropping the last": lambda r, n: r.batch(
        reader=upto(n), batch_size=4.0, drop_last=True
    ),
    "shuffle": lambda r, n: r.shuffle(reader=upto(n), buf_size=5),
    "shuffle of no size": lambda r, n: r.shuffle(upto(n), 0),
    "buffered": lambda r, n: r.buffered(reader=pairs(n), size=3),
    "buffered without limit": lambda r, n: r.buffered(pairs(n), 0),
    "map_readers": lambda r, n: r.map_readers(pow, upto(n), upto(6)),
    "xmap_readers": lambda r, n: r.xmap_readers(
        mapper=str, reader=upto(n), process_num=2, buffer_size=3, order=True
    ),
    "unordered xmap_readers": lambda r, n: lambda: sorted(r.xmap_readers(str, upto(n), 3, 2)()),
    "chain": lambda r, n: r.chain(upto(n), upto(0), pairs(2)),
    "compose": lambda r, n: r.compose(upto(n), pairs(n), r.batch(upto(n), 1)),
    "compose unchecked": lambda r, n: r.compose(upto(n), pairs(6), check_alignment=False),
    "firstn": lambda r, n: r.firstn(reader=upto(n), n=6),
    "firstn of everything": lambda r, n: r.firstn(upto(n), -1),
    "cache": lambda r, n: r.cache(r.shuffle(upto(n), 99)),
    "together": lambda r, n: r.batch(r.shuffle(r.buffered(r.chain(pairs(n), pairs(3)), 2), 7), 3),
}


@pytest.mark.parametrize("size", [0, 1, 8, 23])
@pytest.mark.parametrize("name", PIPELINES)
def test_two_epochs_agree(name, size):
    def epochs(library):
        random.seed(size)
        reader = PIPELINES[name](library, size)
        return list(reader()), list(reader()), random.getstate()

    assert epochs(readers) == epochs(PADDLE)


@pytest.mark.parametrize("library", [readers, PADDLE], ids=["batchline", "paddle"])
def test_errors_agree(library):
    with pytest.raises(ValueError, match="batch_size"):
        library.batch(upto(3), 0)
    with pytest.raises(library.ComposeNotAligned):
        list(library.compose(upto(3), upto(4))())
    assert issubclass(library.ComposeNotAligned, ValueError)


def test_feed_agrees_with_data_feeder():
    fields = {"image": ("float32", [-1, 2, 2]), "label": ("int64", [-1, 1])}
    batches = paddle.batch(lambda: ((np.arange(4.0) * n, n) for n in range(5)), 2)
    paddle.enable_static()
    try:
        with paddle.static.program_guard(paddle.static.Program()):
            inputs = [paddle.static.data(name, shape, to) for name, (to, shape) in fields.items()]
            feeder = paddle.base.DataFeeder(inputs, paddle.CPUPlace())
            expected = [feeder.feed(samples) for samples in batches()]
    finally:
        paddle.disable_static()
    for ours, theirs in zip(readers.feed(batches, fields)(), expected, strict=True):
        assert list(ours) == list(theirs)
        for name in fields:
            np.testing.assert_array_equal(ours[name], np.array(theirs[name]), strict=True)


def points():
    generator = np.random.default_rng(0)
    for x in generator.normal(size=(200, 3)).astype(np.float32):
        yield x, x @ np.float32([[1], [-2], [3]])


def fitted_weights(batches):
    paddle.seed(0)
    model = paddle.nn.Linear(3, 1)
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    for _ in range(5):
        for x, y in batches():
            loss = paddle.nn.functional.mse_loss(model(paddle.to_tensor(x)), paddle.to_tensor(y))
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
    return model.weight.numpy().ravel()


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_paddle_reader_trains_a_paddle_model_through_the_loader(num_workers):
    reader = paddle.reader.shuffle(points, 50)
    with DataLoader(reader, 16, shuffle_buffer=64, seed=0, num_workers=num_workers) as loader:
        np.testing.assert_allclose(fitted_weights(lambda: loader), [1, -2, 3], atol=1e-2)


def test_feed_trains_a_paddle_model():
    fields = {"x": ("float32", [-1, 3]), "y": ("float32", [-1, 1])}
    fed = readers.feed(paddle.batch(points, 16), fields)
    weights = fitted_weights(lambda: (batch.values() for batch in fed()))
    np.testing.assert_allclose(weights, [1, -2, 3], atol=1e-2)


def test_lanes_train_a_paddle_language_model_without_torch():
    paddle.seed(0)
    model = paddle.nn.Sequential(paddle.nn.Embedding(7, 8), paddle.nn.Linear(8, 7))
    optimizer = paddle.optimizer.Adam(0.1, parameters=model.parameters())
    tokens = np.arange(1003, dtype=np.uint16) % 7
    for inputs, targets in DataLoader(bl.Lanes(tokens, lanes=4, length=6, keep_tail=True), 4):
        logits = model(paddle.to_tensor(inputs))
        loss = paddle.nn.functional.cross_entropy(logits, paddle.to_tensor(targets))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
    assert (targets == -100).any() and float(loss) < 0.01
    assert "torch" not in sys.modules
