"""Two real processes run this file as a script, once for all its cases. A case gets its rank, or 0 in one process."""

import contextlib
import io
import os
import pickle
import signal
import socket
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

import deltaprop as dp
from deltaprop import layers

ROW_COUNT = 97  # In batches of 12 the last has one row, so rank 0 gets none. Batches of 13 are split unevenly.
X = np.random.default_rng(0).normal(size=(ROW_COUNT, 6))
Y = (X[:, 0] > 0) + 1 * (X[:, 1] > 0)
WEIGHTS = np.random.default_rng(1).random(ROW_COUNT)


def create_network(seed=0, **options):
    return dp.Network([6, 9, 3], "tanh", dtype="float64", seed=seed, **options)


def get_state_arrays(model):
    """Return the weights, optimiser moments, activation counts and history."""
    return getattr(model, "network_", model).state()[1]


def fit_network(rank, x=X, device="cpu", **options):
    net = create_network(device=device)
    net.fit(x, Y, **{"batch_size": 12, "epochs": 3} | options)
    return get_state_arrays(net) | {"cost": np.array(net.history.cost)}


def fit_layered_network(rank, dropout=0.3, **options):
    block = layers.Residual(
        [layers.Dense(9, "tanh"), layers.Dropout(dropout), layers.BatchNorm(), layers.GatedDense(6)]
    )
    tree = [layers.BatchNorm(), block, layers.LayerNorm(), layers.Dense(3, "softmax")]
    net = dp.Network.from_layers(tree, 6, frozen=["gains.0", "shifts.0"], dtype="float64", seed=0, device="numpy")
    net.fit(X, Y, **{"batch_size": 12, "epochs": 2, "optimizer": dp.SGD(0.1)} | options)
    return get_state_arrays(net)


def fit_classifier(rank, **options):
    return get_state_arrays(dp.MLPClassifier((9,), batch_size=13, max_iter=8, random_state=0, **options).fit(X, Y))


def fit_autoencoder(rank, sparsity, x=X, **options):
    settings = {"batch_size": 12, "max_iter": 3, "warmup_steps": 10, "dead_after": 30, "log_every": 5} | options
    return get_state_arrays(dp.SparseAutoencoder(40, sparsity, dtype="float64", random_state=0, **settings).fit(x))


def fit_transcoder(rank):
    settings = {"batch_size": 12, "max_iter": 3, "warmup_steps": 10, "dead_after": 30, "random_state": 0}
    model = dp.Transcoder(40, dp.BatchTopK(2), True, dtype="float64", device="numpy", **settings)
    return get_state_arrays(model.fit(X, np.tanh(X[:, :4])))


SEEDED_CASES = {
    "adam": fit_network,
    "numpy": partial(fit_network, device="numpy", dropout=0.3),
    "dropout": partial(
        fit_network, batch_size=13, dropout=0.3, optimizer=dp.SGD(0.1, momentum=0.9), schedule=dp.Cosine(3)
    ),
    "weights": partial(fit_network, sample_weight=WEIGHTS, weight_decay=0.1, decoupled_weight_decay=0.1, clip_norm=0.1),
    "sparse rows": partial(fit_network, x=sparse.csr_array(X * (X > 0))),
    "lbfgs": partial(fit_network, optimizer=dp.LBFGS(), epochs=8, sample_weight=WEIGHTS, weight_decay=0.01),
    "stopping": partial(
        fit_network, epochs=50, validation=(X[:9], Y[9:18]), stopping=dp.EarlyStopping(2, tolerance=0.1)
    ),
    "batch norm": fit_layered_network,
    "batch norm by lbfgs": partial(fit_layered_network, dropout=0.0, optimizer=dp.LBFGS(), epochs=5),
    "estimator": partial(fit_classifier, early_stopping=True, alpha=0.1),
    "KL": partial(fit_autoencoder, sparsity=dp.KL()),
    "KL by lbfgs": partial(fit_autoencoder, sparsity=dp.KL(), solver="lbfgs", batch_size=None, max_iter=6),
    "L1": partial(fit_autoencoder, sparsity=dp.L1(0.1), weight_decay=0.01),
    "TopK": partial(fit_autoencoder, sparsity=dp.TopK(2)),
    "BatchTopK": partial(fit_autoencoder, sparsity=dp.BatchTopK(2)),
    "TopK on numpy": partial(fit_autoencoder, sparsity=dp.TopK(2), device="numpy"),
    "Matryoshka": partial(fit_autoencoder, sparsity=dp.MatryoshkaBatchTopK(2)),
    "target_l0": partial(fit_autoencoder, sparsity=dp.JumpReLU(target_l0=2)),
    "BatchTopK with too few z": partial(fit_autoencoder, sparsity=dp.BatchTopK(30)),
    "JumpReLU": partial(fit_autoencoder, sparsity=dp.JumpReLU(0.1)),
    "transcoder": fit_transcoder,
    "stream": partial(fit_autoencoder, sparsity=dp.TopK(2), x=[X[:50], X[50:]]),
}


def fit_unseeded_network(rank):
    net = create_network(seed=None)
    net.fit(X, Y, batch_size=12, epochs=2, dropout=0.2)
    return get_state_arrays(net)


UNSEEDED_CASES = {
    "unseeded network": fit_unseeded_network,
    "unseeded estimator": lambda rank: get_state_arrays(dp.MLPRegressor(max_iter=3, early_stopping=True).fit(X, Y)),
    "unseeded autoencoder": lambda rank: get_state_arrays(dp.SparseAutoencoder(12, dp.TopK(2), max_iter=2).fit(X)),
}


def replace_input(row, value):
    x = X.copy()
    x[row, 0] = value
    return x


def raise_lookup_error(model):
    raise LookupError("No such file")


ERROR_CASES = {
    "other data": (lambda rank: fit_network(rank, replace_input(50, rank)), ValueError, "differ in the checksum of x"),
    "other rate": (lambda rank: fit_network(rank, optimizer=dp.SGD(1 + rank)), ValueError, "differ in optimizer"),
    "other sizes": (lambda rank: dp.Network([6, 4 + rank, 3]).fit(X, Y), ValueError, "differ in sizes"),
    "fewer rows": (
        lambda rank: dp.MLPRegressor(early_stopping=True).fit(X[rank:], Y[rank:]),
        ValueError,
        "number of rows: 97 on rank 0, and 96 on rank 1",
    ),
    "other k": (lambda rank: fit_autoencoder(rank, dp.TopK(2 + rank)), ValueError, "differ in sparsity"),
    "shorter stream": (
        lambda rank: fit_autoencoder(rank, dp.TopK(2), iter([X, X][rank:]), max_iter=1),
        ValueError,
        "ranks differ",
    ),
    "other models": (lambda rank: (fit_classifier if rank else fit_network)(rank), ValueError, "ranks differ"),
    "invalid option on one rank": (lambda rank: fit_network(rank, dropout=2 * rank), ValueError, "dropout"),
    "NaN that one rank reads": (lambda rank: fit_network(rank, replace_input(96, np.nan)), ValueError, "NaN in row 96"),
    "callback fails on one rank": (
        lambda rank: fit_network(rank, callbacks=[raise_lookup_error] * rank),
        LookupError,
        "No such file",
    ),
    "fit on one rank in a callback": (
        lambda rank: fit_network(rank, callbacks=[lambda net: fit_network(0)] * rank),
        ValueError,
        "different collectives",
    ),
}


def fit_until_divergence(rank):
    net = dp.Network([6, 9, 1], output="identity", dtype="float64", seed=0)
    with pytest.raises(dp.DivergenceError) as error_info:
        net.fit(X, Y, optimizer=dp.SGD(50), batch_size=13, epochs=100)
    return str(error_info.value), net.train_state.steps, np.isfinite(net.weights[0]).all()


def stop_network_on_one_rank(rank):
    return len(fit_network(rank, epochs=9, callbacks=[lambda net: len(net.history) == 2] * rank)["cost"])


def stop_autoencoder_on_one_rank(rank):
    return fit_autoencoder(rank, dp.TopK(2), callbacks=[lambda model: True] * rank)["history.steps"].tolist()


def interrupt_one_rank(rank):
    net = create_network()
    with pytest.raises(KeyboardInterrupt):
        net.fit(X, Y, batch_size=12, epochs=9, callbacks=[lambda net: signal.raise_signal(signal.SIGINT)] * rank)
    net.fit(X, Y, batch_size=12, epochs=3 - len(net.history))
    return get_state_arrays(net), signal.getsignal(signal.SIGINT) is signal.default_int_handler


def capture_output(rank):
    with contextlib.redirect_stderr(io.StringIO()) as stderr, contextlib.redirect_stdout(io.StringIO()) as stdout:
        fit_network(rank, progress=True, callbacks=[dp.Checkpoint(f"network-{rank}")])
        fit_classifier(rank, verbose=True, callbacks=[dp.Checkpoint(f"estimator-{rank}")])
        fit_autoencoder(rank, dp.TopK(2), progress=True, callbacks=[dp.Checkpoint(f"autoencoder-{rank}")])
    return bool(stderr.getvalue()), bool(stdout.getvalue()), sorted(path.name for path in Path().glob(f"*-{rank}"))


def save_outside_fit(rank):
    net = dp.Network([2, 2], seed=rank)
    net.save(f"own.{rank}")
    return np.array_equal(dp.load(f"own.{rank}").weights[0], net.weights[0])


def fit_on_one_rank(rank):
    """Rank 0 makes no call, so any collective would desynchronise the later cases."""
    if not rank:
        return None
    with dp.alone():
        fit_network(rank, callbacks=[dp.Checkpoint("probe")])
    with ThreadPoolExecutor(1) as pool:
        in_thread = pool.submit(fit_network, rank).result()
    table = dp.TabularClassifier(preset="fast", random_state=0, n_jobs=1).fit(X, Y)
    return get_state_arrays(dp.load("probe")), in_thread, table.score(X, Y)


def exit_one_rank(rank):
    """The last case. Rank 1 does not return from it."""
    return fit_network(rank, callbacks=[lambda net: os._exit(0)] * rank)


OTHER_CASES = (
    save_outside_fit,
    fit_on_one_rank,
    fit_until_divergence,
    stop_network_on_one_rank,
    stop_autoencoder_on_one_rank,
    interrupt_one_rank,
    capture_output,
    exit_one_rank,
)
CASES = (
    {name: case for name, (case, *_) in ERROR_CASES.items()}
    | SEEDED_CASES
    | UNSEEDED_CASES
    | {f.__name__: f for f in OTHER_CASES}
)


def run_cases(rank):
    import torch.distributed as dist

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", Path("store").resolve().as_uri(), timedelta(seconds=120), world_size=2, rank=rank)
    for name, case in CASES.items():
        try:
            result = case(rank)
        except Exception as error:  # noqa: BLE001
            result = error
        Path(f"{name}.{rank}.pickle").write_bytes(pickle.dumps(result))


@pytest.fixture(scope="module")
def get_result(tmp_path_factory):
    """A function that returns what a case returned or raised on a rank."""
    pytest.importorskip("torch")
    directory = tmp_path_factory.mktemp("group")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
    processes = [subprocess.Popen([sys.executable, __file__, rank], cwd=directory, env=environment) for rank in "01"]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return lambda name, rank: pickle.loads((directory / f"{name}.{rank}.pickle").read_bytes())


def assert_arrays_close(actual, expected, tolerance=1e-9):
    if isinstance(actual, Exception):
        raise actual
    assert actual.keys() <= expected.keys()
    for name, array in actual.items():
        np.testing.assert_allclose(array, expected[name], rtol=tolerance, atol=tolerance, err_msg=name)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", SEEDED_CASES)
def test_two_processes_give_the_result_of_one(get_result, name):
    assert_arrays_close(get_result(name, 0), SEEDED_CASES[name](0))


@pytest.mark.parametrize("name", [*SEEDED_CASES, *UNSEEDED_CASES])
def test_ranks_end_with_bitwise_equal_state(get_result, name):
    assert_arrays_close(get_result(name, 1), get_result(name, 0), tolerance=0)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("name", ERROR_CASES)
def test_error_is_raised_on_every_rank(get_result, name, rank):
    _, error_type, message = ERROR_CASES[name]
    assert type(get_result(name, rank)) is error_type
    assert message in str(get_result(name, rank))


@pytest.mark.parametrize("rank", [0, 1])
def test_ranks_stop_together(get_result, rank):
    assert get_result("fit_until_divergence", rank) == fit_until_divergence(0)
    assert get_result("stop_network_on_one_rank", rank) == 2
    assert get_result("stop_autoencoder_on_one_rank", rank) == [5]


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_on_one_rank_stops_both_in_a_resumable_state(get_result, rank):
    actual, is_handler_restored = get_result("interrupt_one_rank", rank)
    assert_arrays_close(actual, fit_network(0))
    assert is_handler_restored


def test_only_rank_0_writes_and_prints(get_result):
    assert get_result("capture_output", 0) == (True, True, ["autoencoder-0", "estimator-0", "network-0"])
    assert get_result("capture_output", 1) == (False, False, [])


@pytest.mark.parametrize("rank", [0, 1])
def test_save_outside_a_fit_writes_on_every_rank(get_result, rank):
    assert get_result("save_outside_fit", rank) is True


def test_one_rank_fits_locally_under_alone_in_a_thread_or_on_a_table(get_result):
    probe, in_thread, accuracy = get_result("fit_on_one_rank", 1)
    assert_arrays_close(probe, fit_network(0), tolerance=0)
    assert_arrays_close(in_thread, fit_network(0), tolerance=0)
    assert accuracy > 0.8


def test_exit_of_a_rank_raises_on_the_other(get_result):
    assert type(get_result("exit_one_rank", 0)) is ConnectionError


def test_single_process_fit_does_not_import_torch(run_python):
    script = "import sys, deltaprop as dp; dp.Network([1, 2]).fit([[0.0]], [1]); print('torch' in sys.modules)"
    assert run_python(script) == "False\n"


if __name__ == "__main__":
    run_cases(int(sys.argv[1]))
