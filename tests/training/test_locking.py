"""Training calls on one model from several threads are serialised."""

import copy
import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone

import deltaprop as dp
from deltaprop.training.locking import get_training_lock
from tests.cases import get_state_bytes, make_problem


def test_concurrent_network_fits_equal_sequential_fits():
    net, x, y = make_problem([5, 20, 3], 200, labels=True)
    expected = net.copy()
    expected.fit(x, y, epochs=60)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: net.fit(x, y, epochs=1), range(60)))
    assert get_state_bytes(net) == get_state_bytes(expected)


def test_concurrent_partial_fits_equal_sequential_ones_from_the_first_call():
    _, x, y = make_problem([5, 3], 50, labels=True)
    model, expected = (dp.MLPClassifier(7, batch_size=16, random_state=0) for _ in range(2))
    for _ in range(80):
        expected.partial_fit(x, y, classes=[0, 1, 2])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: model.partial_fit(x, y, classes=[0, 1, 2]), range(80)))
    assert (model.t_, model.loss_curve_) == (expected.t_, expected.loss_curve_)
    assert_array_equal(model.coefs_[0], expected.coefs_[0])


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, clone, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_duplicate_of_a_locked_model_is_not_locked(duplicate):
    model = dp.MLPRegressor().partial_fit([[0], [1]], [0, 1])
    with get_training_lock(model), ThreadPoolExecutor(1) as pool:
        locks = get_training_lock(model), get_training_lock(duplicate(model))
        assert [pool.submit(lock.acquire, blocking=False).result() for lock in locks] == [False, True]


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_forked_child_trains_a_model_that_a_parent_thread_has_locked():
    model = dp.MLPRegressor().partial_fit([[0], [1]], [0, 1])
    lock = get_training_lock(model)
    holder = threading.Thread(target=lock.acquire)
    holder.start()
    holder.join()
    child = multiprocessing.get_context("fork").Process(
        target=model.partial_fit, args=([[0], [1]], [0, 1]), daemon=True
    )
    child.start()
    child.join(120)
    assert child.exitcode == 0
