"""The NumPy loader feeding real, compiled JAX steps. `make interop` runs these."""

import jax
import jax.numpy as jnp
import numpy as np

import batchline as bl
from batchline.numpy import DataLoader


def fit(loss, parameters, loader, rate, epochs):
    @jax.jit
    def step(parameters, batch):
        return parameters - rate * jax.grad(loss)(parameters, batch)

    for _ in range(epochs):
        for batch in loader:
            parameters = step(parameters, batch)
    return np.asarray(parameters)


def test_a_reader():
    def points():
        for x in np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32):
            yield {"x": x, "y": x @ np.float32([1, -2, 3])}

    def loss(weights, batch):
        return jnp.mean((batch["x"] @ weights - batch["y"]) ** 2)

    loader = DataLoader(points, batch_size=16, shuffle_buffer=64, seed=0, drop_last=True)
    np.testing.assert_allclose(fit(loss, jnp.zeros(3), loader, 0.1, 5), [1, -2, 3], atol=1e-2)


def test_padded_batches_go_into_a_compiled_step_whole():
    rows = [np.random.default_rng(size).normal(size=size % 4 + 1) for size in range(64)]
    table = bl.Table((bl.Ragged(rows, pad_value=99), [2 * row.sum() for row in rows]))

    def loss(weight, batch):
        sequences, totals = batch
        sums = jnp.where(sequences.mask, sequences.values, 0).sum(axis=1)
        return jnp.mean((weight * sums - totals) ** 2)

    loader = DataLoader(table, batch_size=16, shuffle=True, seed=0)
    np.testing.assert_allclose(fit(loss, jnp.zeros(()), loader, 0.1, 5), 2, atol=1e-2)


def test_packs_teach_no_successor_across_documents():
    documents = [list(range(start, 6)) for start in range(1, 5)] * 20

    def loss(logits, packs):
        scores = jax.nn.log_softmax(logits[packs.values])
        return -(scores * jax.nn.one_hot(packs.targets, 6)).sum()  # -100 matches no class

    loader = DataLoader(bl.Packed(documents, 8), batch_size=4, shuffle=True, seed=0)
    logits = fit(loss, jnp.zeros((6, 6)), loader, 0.1, 2)
    assert logits[1:5].argmax(axis=1).tolist() == [2, 3, 4, 5]
    assert not logits[[0, 5]].any(), "neither padding nor a last token has a target"
