"""The workloads, written once for both libraries. A fit's checksum is its final loss."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import scipy.optimize
from joblib.externals.loky import get_reusable_executor
from sklearn.model_selection import GridSearchCV
from threadpoolctl import ThreadpoolController

import deltaprop as dp
from benchmarks.datasets import Dataset
from benchmarks.harness.benchmark import DELTAPROP
from benchmarks.harness.workload import Variant, Workload
from benchmarks.suites.estimators.models import create_estimator, fit_prediction_model, get_arrays
from benchmarks.trainers.base import THREAD_VARIANTS

GRID = {"alpha": [1e-4, 1e-2], "learning_rate_init": [1e-3, 1e-2]}
get_final_loss = attrgetter("loss_")


def build_fit(dataset: Dataset, library: str, dtype: str, **parameters: Any) -> Workload:
    x, y = get_arrays(dataset, dtype)
    return Workload(
        _create_variants(library, lambda: create_estimator(library, dataset.case, **parameters).fit(x, y)),
        get_final_loss,
    )


def build_network_fit(dataset: Dataset, dtype: str, solver: str, max_iter: int) -> Workload:
    """Train the estimator's network with `Network.fit`, from different initial weights and shuffles."""
    case, (x, y) = dataset.case, get_arrays(dataset, dtype)
    defaults = create_estimator(DELTAPROP, case)
    rate, decay = defaults.learning_rate_init, defaults.alpha / case.batch_size
    optimizer = (
        dp.Adam(rate) if solver == "adam" else dp.SGD(rate, defaults.momentum, nesterov=defaults.nesterovs_momentum)
    )
    # Binary classification has one logistic output.
    sizes, output = ((*case.sizes[:-1], 1), "sigmoid") if case.sizes[-1] == 2 else (case.sizes, "softmax")

    def fit_network() -> dp.History:
        net = dp.Network(sizes, output=output, dtype=dtype, seed=0)
        return net.fit(x, y, optimizer=optimizer, batch_size=case.batch_size, epochs=max_iter, weight_decay=decay)

    return Workload([Variant(fit_network)], lambda history: history.cost[-1])


def build_lbfgs_evaluation(dataset: Dataset, library: str, dtype: str, max_iter: int) -> Workload:
    """Time a fit, divided by SciPy's count of loss and gradient evaluations."""
    workload, minimize, counts = (
        build_fit(dataset, library, dtype, solver="lbfgs", max_iter=max_iter),
        scipy.optimize.minimize,
        [],
    )

    def minimize_and_count(*arguments: Any, **keywords: Any) -> scipy.optimize.OptimizeResult:
        result = minimize(*arguments, **keywords)
        counts.append(result.nfev)
        return result

    scipy.optimize.minimize = minimize_and_count
    restore = partial(setattr, scipy.optimize, "minimize", minimize)
    return replace(workload, get_metrics=lambda seconds, _: {"time": seconds / counts[-1]}, close=restore)


def build_partial_fit(dataset: Dataset, library: str, dtype: str) -> Workload:
    """The checksum is the first step's loss, because the faster library takes more steps in a sample."""
    x, y = get_arrays(dataset, dtype)
    model = create_estimator(library, dataset.case).partial_fit(x, y, classes=np.arange(dataset.case.sizes[-1]))
    return Workload(_create_variants(library, partial(model.partial_fit, x, y)), lambda model: model.loss_curve_[0])


def build_predict(dataset: Dataset, library: str, dtype: str) -> Workload:
    """The checksum is the mean class index."""
    x, _ = get_arrays(dataset, dtype)
    return Workload(
        _create_variants(library, partial(fit_prediction_model(library, dataset.case, dtype).predict, x)), np.mean
    )


def build_grid_search(dataset: Dataset, library: str, dtype: str, **parameters: Any) -> Workload:
    """Four candidates, five folds and the refit. joblib limits threads and reuses its processes between rounds."""
    search = GridSearchCV(create_estimator(library, dataset.case, **parameters), GRID, cv=5, n_jobs=-1)
    variants = _create_variants(library, partial(search.fit, *get_arrays(dataset, dtype)))
    # A worker cannot exit while joblib's processes are running.
    return Workload(variants, attrgetter("best_score_"), close=lambda: get_reusable_executor(reuse=True).shutdown())


def _create_variants(library: str, call: Callable[[], Any]) -> list[Variant]:
    """deltaprop runs at its defaults. scikit-learn runs with one BLAS thread and with all."""
    if library == DELTAPROP:
        return [Variant(call)]
    limit = ThreadpoolController().limit
    return [Variant(call, f"threads={v['threads']}", partial(limit, limits=v["threads"])) for v in THREAD_VARIANTS]
