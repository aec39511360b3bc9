"""`Network.fit` on an iterable of batches."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import deltaprop as dp
from deltaprop.training import batches as batches_module

RNG = np.random.default_rng(0)
X, Y, WEIGHTS = RNG.normal(size=(50, 4)), RNG.integers(3, size=50), RNG.uniform(0.1, 3, 50)


def create_network():
    return dp.Network([4, 5, 3], "tanh", dtype="float64", seed=0)


def split_batches(*arrays, size=8):
    return [tuple(array[start : start + size] for array in arrays) for start in range(0, 50, size)]


def test_each_batch_is_one_gradient_step_whatever_its_size_and_format():
    batches = [(X[:3], Y[:3]), (sparse.csr_array(X[3:20]), Y[3:20]), (X[20:21].tolist(), np.eye(3)[Y[20:21]])]
    actual, expected = create_network(), create_network()
    actual.fit(batches, optimizer=dp.SGD(0.3), epochs=2)
    for x, y in 2 * batches:
        gradient = expected.gradient(x, y)
        expected.weights = [w - 0.3 * g for w, g in zip(expected.weights, gradient.grad_weights, strict=True)]
        expected.biases = [b - 0.3 * g for b, g in zip(expected.biases, gradient.grad_biases, strict=True)]
    assert_allclose(actual.weights[0], expected.weights[0], atol=1e-12)


@pytest.mark.parametrize("max_chunk_values", [1 << 22, 40])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_list_of_batches_trains_as_unshuffled_arrays(monkeypatch, max_chunk_values, convert):
    monkeypatch.setattr(batches_module, "_MAX_CHUNK_VALUES", max_chunk_values)
    options = {"epochs": 3, "schedule": dp.Cosine(3, 1), "dropout": 0.2, "validation": (X, Y)}
    actual, expected = create_network(), create_network()
    history = actual.fit(split_batches(convert(X), Y), **options)
    expected_history = expected.fit(convert(X), Y, batch_size=8, shuffle=False, **options)
    assert_allclose(actual.weights[0], expected.weights[0], atol=1e-12)
    assert_allclose([history.cost, history.validation_cost], [expected_history.cost, expected_history.validation_cost])


def test_weights_are_relative_to_those_of_the_other_batches():
    actual, expected = create_network(), create_network()
    history = actual.fit(split_batches(X, Y, 1e-30 * WEIGHTS), optimizer=dp.SGD(0.3), epochs=2)
    options = {"optimizer": dp.SGD(0.3), "epochs": 2, "batch_size": 8, "shuffle": False}
    assert_allclose(history.cost, expected.fit(X, Y, sample_weight=WEIGHTS, **options).cost)
    assert_allclose(actual.weights[0], expected.weights[0], atol=1e-12)


def test_generator_that_reuses_its_buffer_gives_one_epoch():
    def generate_batches():
        buffer = np.empty((10, 4))
        for x, y in split_batches(X, Y, size=10):
            buffer[:] = x
            yield buffer, y

    actual, expected = create_network(), create_network()
    assert len(actual.fit(generate_batches(), epochs=5)) == 1
    expected.fit(X, Y, batch_size=10, shuffle=False, epochs=1)
    assert_allclose(actual.weights[0], expected.weights[0], atol=1e-12)


def test_invalid_batch_is_named_and_an_iterator_keeps_the_batches_before_it():
    batches = split_batches(np.where(np.arange(50)[:, None] == 18, np.nan, X), Y)
    from_list, from_iterator, expected = create_network(), create_network(), create_network()
    for network, source in (from_list, batches), (from_iterator, iter(batches)):
        with pytest.raises(ValueError, match="batch 2: x has NaN in row 2"):
            network.fit(source)
    assert_array_equal(from_list.weights[0], expected.weights[0])
    expected.fit(batches[:2], epochs=1)
    assert_array_equal(from_iterator.weights[0], expected.weights[0])


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (X, {}, "y is missing"),
        ([], {}, "x gave no batches in epoch 1"),
        ([X], {}, r"batch 0 must be \(x, y\)"),
        ([(X, Y)], {"optimizer": dp.LBFGS()}, "needs x and y as arrays"),
        ([(X, Y)], {"sample_weight": WEIGHTS}, "sample_weight needs x and y as arrays"),
    ],
)
def test_invalid_use_of_an_iterable_is_rejected(x, options, message):
    with pytest.raises(ValueError, match=message):
        create_network().fit(x, **options)


def test_interrupt_in_a_generator_keeps_the_batches_that_it_gave():
    def generate_batches():
        yield from [(np.ones((2, 1)), np.ones(2))] * 7
        raise KeyboardInterrupt

    net = dp.Network([1, 1], output="identity")
    with pytest.raises(KeyboardInterrupt):
        net.fit(generate_batches())
    assert net.train_state.steps == 7


def test_batch_of_zero_weight_is_skipped():
    batch, zero_batch = (np.ones((2, 1)), np.ones(2), [1, 2]), (np.ones((2, 1)), np.zeros(2), np.zeros(2))
    actual, expected = (dp.Network([1, 1], output="identity", seed=0) for _ in range(2))
    actual.fit([batch, zero_batch, batch], epochs=1)
    expected.fit([batch, batch], epochs=1)
    assert actual.weights[0] == expected.weights[0]
