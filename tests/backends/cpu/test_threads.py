import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import deltaprop as dp
from deltaprop.backends.cpu.runtime import schedule
from tests.cases import ANY_SIZES, get_state_bytes, make_problem


def train_and_get_bytes(n_jobs, sizes, batch_size, *formulas, **options):
    net, x, y = make_problem(
        sizes, 3 * batch_size + 1, *formulas, labels=True, dtype="float32", n_jobs=n_jobs, **options
    )
    net.fit(x, y, batch_size=batch_size, epochs=2, weight_decay=0.01, validation=(x, y))
    return (
        get_state_bytes(net),
        net.predict(x).tobytes(),
        [gradient.tobytes() for gradient in net.backprop(x, y).grad_weights],
    )


@settings(max_examples=30)
@given(
    hidden=st.lists(ANY_SIZES, min_size=1, max_size=3),
    outputs=ANY_SIZES.filter(lambda size: size > 1),
    batch_size=ANY_SIZES,
    density=st.sampled_from([0.05, 0.3, 1]),
)
@example(hidden=[784, 30], outputs=10, batch_size=10, density=0.2)
@example(hidden=[600, 600, 600], outputs=400, batch_size=3, density=1)
@example(hidden=[6, 20], outputs=3, batch_size=2100, density=1)
def test_results_are_bitwise_independent_of_thread_count(forced_workers, hidden, outputs, batch_size, density):
    expected = train_and_get_bytes(1, [*hidden, outputs], batch_size, density=density)
    for n_jobs in 2, 3, 5:
        forced_workers.clear()
        assert train_and_get_bytes(n_jobs, [*hidden, outputs], batch_size, density=density) == expected
        assert forced_workers == set(range(1, n_jobs))


def test_autotuned_thread_count_gives_bitwise_equal_results(started_workers):
    expected = train_and_get_bytes(1, [301, 257, 129, 10], 201)
    assert not started_workers
    for n_jobs in 2, 3, 5:
        assert train_and_get_bytes(n_jobs, [301, 257, 129, 10], 201) == expected
        assert started_workers == set(range(1, n_jobs))


def test_softmax_in_a_wide_hidden_layer_is_not_split_by_columns(forced_workers):
    assert train_and_get_bytes(3, [600, 300, 200, 4], 4, "softmax") == train_and_get_bytes(
        1, [600, 300, 200, 4], 4, "softmax"
    )


@pytest.mark.parametrize(("sizes", "batch_size"), [([785, 31, 10], 11), ([7, 21, 3], 255)])
def test_tested_shapes_cover_matmuls_with_and_without_split_k(monkeypatch, sizes, batch_size):
    decisions, should_split_k = [], schedule._should_split_k

    def record_decision(*arguments):
        decisions.append(should_split_k(*arguments))
        return decisions[-1]

    monkeypatch.setattr(schedule, "_should_split_k", record_decision)
    train_and_get_bytes(1, sizes, batch_size)
    assert set(decisions) == {False, True}


def test_omp_num_threads_limits_the_default(forced_workers, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    train_and_get_bytes(None, [20, 30, 4], 16)
    assert not forced_workers


def test_one_network_predicts_concurrently(device):
    net, x, _ = make_problem([100, 200, 10], 8 * 500, dtype="float32", device=device)
    batches = np.split(x, 8) * 10
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(net.predict, batches)), [net.predict(batch) for batch in batches])


def test_networks_of_one_shape_train_concurrently(forced_workers):
    def train_network(seed):
        return train_and_get_bytes(2, [40, 50, 4], 32, seed=seed)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(train_network, range(12))) == list(map(train_network, range(12)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system cannot fork.")
def test_forked_child_trains_with_a_new_thread_pool(run_python):
    script = """
        import os, threading, warnings
        from tests.cases import get_state_bytes, make_problem

        def train_network(sizes):
            net, x, y = make_problem(sizes, 600, labels=True, n_jobs=2)
            net.fit(x, y, batch_size=200, epochs=1)
            return get_state_bytes(net)

        warnings.simplefilter("ignore", DeprecationWarning)
        expected = train_network([300, 200, 10])
        if os.fork():
            os.wait()
        else:
            train_network([301, 200, 10])
            print(threading.active_count() > 1, train_network([300, 200, 10]) == expected)
    """
    assert run_python(script) == "True True\n"


def test_fit_works_while_the_interpreter_shuts_down(run_python):
    """The same happens on a user's thread that outlives the main thread."""
    script = """
        import atexit
        from tests.cases import make_problem

        net, x, y = make_problem([300, 200, 10], 600, labels=True, n_jobs=2)
        net.fit(x, y, batch_size=200, epochs=1)
        atexit.register(lambda: print(len(net.fit(x, y, batch_size=300, epochs=3))))
    """
    assert run_python(script) == "3\n"


def test_callers_floating_point_mode_is_restored():
    net, x, y = make_problem([5, 9, 3], 20)
    net.fit(x, y, optimizer=dp.SGD(0.1), epochs=1)
    half_of_tiny = np.full(1, np.finfo(np.float64).tiny) / 2
    assert (half_of_tiny * 1.0).view(np.int64).tolist() == [1 << 51]  # FTZ and DAZ are both off.
