import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import deltaprop as dp
from tests.cases import ANY_SIZES, get_state_bytes, make_problem
from tests.oracle import assert_close, compute_reference_backprop, train_reference


@settings(max_examples=30)
@given(
    sizes=st.lists(ANY_SIZES, min_size=2, max_size=3),
    rows=ANY_SIZES,
    density=st.sampled_from([0, 0.03, 1]),
    sparse_type=st.sampled_from([sparse.csr_array, sparse.csc_matrix, sparse.coo_array]),
)
def test_sparse_rows_train_as_the_reference_loop_does_on_dense_ones(device, sizes, rows, density, sparse_type):
    net, x, y = make_problem(sizes, rows, "tanh", "identity", density=density, device=device)
    assert_close(net.predict(sparse_type(x)), compute_reference_backprop(net, x, y)["a"][-1])
    options = {"optimizer": dp.SGD(0.001, 0.5), "batch_size": rows // 2 + 1, "epochs": 2}
    parameters, costs = train_reference(net, x, y, **options)
    assert_close(net.fit(sparse_type(x), y, shuffle=False, **options).cost, costs)
    assert_close(net.weights[0], parameters[0])


@pytest.mark.parametrize("batch_size", [7, None])
def test_shuffled_and_scaled_rows_give_the_dense_result_at_any_thread_count(forced_workers, batch_size):
    (dense, x, y), (single_threaded, *_), (multi_threaded, *_) = (
        make_problem([60, 300, 3], 2200, density=0.1, input_scale=np.arange(1, 61), n_jobs=n_jobs)
        for n_jobs in (1, 1, 3)
    )
    for net, data in (dense, x), (single_threaded, sparse.csr_array(x)), (multi_threaded, sparse.csr_array(x)):
        net.fit(data, y, batch_size=batch_size, epochs=1, optimizer=dp.SGD(0.01), record_layers=True)
    assert get_state_bytes(single_threaded) == get_state_bytes(multi_threaded)
    assert_close(single_threaded.weights[0], dense.weights[0])
    assert_close(single_threaded.history.delta_norm, dense.history.delta_norm)


def test_sparse_rows_are_never_densified():
    x = sparse.csr_array((np.ones(4000), (np.arange(4000), np.arange(4000) * 5)), shape=(4000, 20_000))
    net = dp.Network([20_000, 2], seed=0)
    tracemalloc.start()
    net.fit(x, np.arange(4000) % 2, batch_size=1000, epochs=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000 * 20_000  # A byte for each entry of one batch.


def test_invalid_entries_raise_with_their_location():
    net, x = dp.Network([3, 2]), sparse.csr_array([[1.0, 0, 0], [0, 0, 0], [0, 2, np.nan]])
    with pytest.raises(ValueError, match="NaN in row 2, column 2"):
        net.predict(x)
    x.indices[0] = 3
    with pytest.raises(ValueError, match="corrupt"):
        net.predict(x)
    with pytest.raises(ValueError, match="input_shift"):
        dp.Network([3, 2], input_shift=1).predict(sparse.eye_array(3))
