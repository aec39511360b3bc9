"""Train many networks of one architecture at once, as in a sweep over seeds or learning rates."""

from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from threading import Event
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deltaprop.backends.parallelism import resolve_thread_count
from deltaprop.formulas.optimizers import LBFGS, Adam, Optimizer
from deltaprop.training.config import TrainingConfig
from deltaprop.training.history import History
from deltaprop.training.locking import get_training_lock
from deltaprop.training.network import Network
from deltaprop.training.progress import ProgressBar, is_progress_shown
from deltaprop.training.trainer import DivergenceError
from deltaprop.validation import validate_n_jobs

_POLL_INTERVAL_SECONDS = 0.1


def fit_networks(
    networks: Sequence[Network],
    x: ArrayLike,
    y: ArrayLike,
    *,
    optimizer: Optimizer | LBFGS | Sequence[Optimizer | LBFGS] = Adam(),  # noqa: B008
    weight_decay: float | Sequence[float] = 0.0,
    decoupled_weight_decay: float | Sequence[float] = 0.0,
    dropout: float | Sequence[float] = 0.0,
    n_jobs: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> list[History]:
    """Train networks of one architecture on the same data. Each ends exactly as after its own `Network.fit`.

    On the CPU each core trains whole networks, which needs no synchronization. On a GPU they share kernel launches.

    Args:
        networks: Distinct networks with equal layers, cost and dtype. Each has its own weights and shuffling.
        x: The inputs, as in `Network.fit`, but not an iterable of batches.
        y: The targets.
        optimizer: One for all networks, or one for each.
        weight_decay: Likewise.
        decoupled_weight_decay: Likewise.
        dropout: Likewise.
        n_jobs: The maximum number of threads in total. The networks' own `n_jobs` is not used.
        progress: Whether to show a progress bar on standard error. By default, only in a terminal.
        **options: Those of `Network.fit` other than `callbacks`, such as `epochs`, `batch_size` and `validation`.

    Returns:
        Each network's history of this call.

    Raises:
        ValueError: If the data or an argument is invalid.
        DivergenceError: After all the others are trained, if any network diverged. It keeps its last finite weights.
        KeyboardInterrupt: Each network keeps its completed updates.

    >>> import numpy as np
    >>> x = np.linspace(-1, 1, 200)[:, None]
    >>> networks = [Network([1, 8, 1], output="identity", seed=seed) for seed in range(3)]
    >>> histories = fit_networks(networks, x, x**2, optimizer=[Adam(rate) for rate in (0.001, 0.01, 0.1)], epochs=5)
    >>> len(histories)
    3
    """
    networks = _validate_networks(networks)
    if y is None or "callbacks" in options or callable(options.get("shuffle")):
        raise ValueError(
            "fit_networks takes no iterable of batches, callbacks or shuffle function, because the networks would "
            "share their state. Pass x and y as arrays, or call Network.fit for each network."
        )
    values = {
        "optimizer": optimizer, "weight_decay": weight_decay,
        "decoupled_weight_decay": decoupled_weight_decay, "dropout": dropout,
    }  # fmt: skip
    columns = [_broadcast_option(name, value, len(networks)) for name, value in values.items()]
    own_options = [dict(zip(values, row, strict=True)) for row in zip(*columns, strict=True)]
    for each in own_options:
        TrainingConfig(**each)  # Validates them before any network is trained.
    arguments = [{"x": x, "y": y, **options, **each} for each in own_options]
    results = _run_fits(networks, arguments, resolve_thread_count(validate_n_jobs(n_jobs)), is_progress_shown(progress))
    if diverged := [index for index, result in enumerate(results) if isinstance(result, DivergenceError)]:
        raise DivergenceError(
            f"The networks at indices {diverged} diverged. The others are trained, and each has its `history`. "
            f"networks[{diverged[0]}]: {results[diverged[0]]}"
        )
    return [result for result in results if isinstance(result, History)]


def _validate_networks(networks: Sequence[Network]) -> list[Network]:
    if not isinstance(networks, Sequence) or not networks or not all(isinstance(net, Network) for net in networks):
        raise ValueError("networks must be a non-empty list of Network objects.")
    first_indices: dict[int, int] = {}
    for index, net in enumerate(networks):
        if (first_index := first_indices.setdefault(id(net), index)) != index:
            raise ValueError(f"networks[{index}] is networks[{first_index}]. Create or copy a network for each entry.")
        if net.architecture != networks[0].architecture:
            raise ValueError(f"networks[{index}] differs from networks[0] in its layers, cost or dtype.")
    return list(networks)


def _broadcast_option(name: str, value: Any, network_count: int) -> list[Any]:
    values = list(value) if isinstance(value, Sequence) or np.ndim(value) else [value] * network_count
    if len(values) != network_count:
        raise ValueError(f"{name} has {len(values)} entries, but there are {network_count} networks.")
    return values


def _run_fits(
    networks: list[Network], arguments: list[dict[str, Any]], core_count: int, show_progress: bool
) -> list[History | DivergenceError]:
    # A GPU batches the calls of concurrent threads.
    thread_count = min(core_count, len(networks)) if networks[0].device in ("cpu", "numpy") else len(networks)
    fractions, cancellation = [0.0] * len(networks), Event()

    def fit_network(index: int, net: Network) -> History | DivergenceError:
        def record_progress(fraction: float) -> None:
            fractions[index] = fraction
            if cancellation.is_set():
                raise KeyboardInterrupt

        with get_training_lock(net):
            own_n_jobs, net.n_jobs = net.n_jobs, core_count // thread_count or 1
            try:
                return net.fit(**arguments[index], progress=record_progress)
            except DivergenceError as error:
                return error
            finally:
                net.n_jobs, fractions[index] = own_n_jobs, 1.0

    bar = ProgressBar(lambda fraction: f"{len(networks)} networks, {fraction:.0%}")
    pool = ThreadPoolExecutor(thread_count, "deltaprop-network")
    try:
        futures = [pool.submit(fit_network, index, net) for index, net in enumerate(networks)]
        pending = set(futures)
        while pending:
            done, pending = wait(pending, _POLL_INTERVAL_SECONDS, FIRST_EXCEPTION)
            for future in done:
                future.result()
            if show_progress:
                bar.on_progress(sum(fractions) / len(networks))
        return [future.result() for future in futures]
    finally:
        cancellation.set()
        pool.shutdown(cancel_futures=True)
        bar.close()
