"""The parameters of both MLP estimators, and their conversion to arguments of `Network`."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
import sklearn
from sklearn.base import BaseEstimator
from sklearn.utils._param_validation import Interval, Options, StrOptions

from deltaprop.formulas.activations import ACTIVATIONS, Activation
from deltaprop.formulas.optimizers import LBFGS, OPTIMIZERS, SGD, Adam, Optimizer
from deltaprop.training.callbacks import Callback, validate_callbacks
from deltaprop.training.schedules import Cosine, InverseScaling, Schedule
from deltaprop.training.stopping import EarlyStopping

type Activations = str | Activation | Sequence[str | Activation]

_ADAPTIVE_DIVISOR = 5
_COUNT, _FRACTION = Interval(Integral, 1, None, closed="left"), Interval(Real, 0, 1, closed="left")
_POSITIVE, _NON_NEGATIVE = Interval(Real, 0, None, closed="neither"), Interval(Real, 0, None, closed="left")


@dataclass(eq=False, repr=False, kw_only=True)
class MLPParameters(BaseEstimator):  # type: ignore[misc]
    """The keyword-only parameters. Each estimator declares its positional ones, whose order differs."""

    solver: str = "adam"
    alpha: float = 0.0001
    batch_size: int | str = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float = 0.001
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: int | np.random.RandomState | None = None
    tol: float = 1e-4
    verbose: bool | int = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: float = 10
    max_fun: int = 15000

    scoring: str | Callable[..., float] | None = None
    dropout: float = 0.0
    decoupled_weight_decay: float = 0.0
    clip_norm: float | None = None
    schedule_epochs: float | None = None
    warmup_epochs: float = 0.0
    callbacks: Sequence[Callback] | None = None
    progress: bool = False
    device: str = "cpu"
    n_jobs: int | None = None

    # Not taken from scikit-learn's MLP, whose module would double the time of our import.
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **{name: [_COUNT] for name in ("max_iter", "max_fun")},
        **{name: [_FRACTION] for name in ("validation_fraction", "beta_1", "beta_2", "dropout")},
        **{name: [_POSITIVE] for name in ("learning_rate_init", "epsilon")},
        **{name: [_POSITIVE, None] for name in ("clip_norm", "schedule_epochs")},
        **{name: [_NON_NEGATIVE] for name in ("alpha", "power_t", "tol", "decoupled_weight_decay", "warmup_epochs")},
        **{name: ["boolean"] for name in ("shuffle", "warm_start", "nesterovs_momentum", "early_stopping", "progress")},
        "hidden_layer_sizes": ["array-like", _COUNT],
        "activation": [StrOptions({*ACTIVATIONS, "logistic"}), Activation, list, tuple],
        "solver": [StrOptions({*OPTIMIZERS, "lbfgs"})],
        "batch_size": [StrOptions({"auto"}), _COUNT],
        "learning_rate": [StrOptions({"constant", "invscaling", "adaptive", "cosine"})],
        "random_state": ["random_state"],
        "verbose": ["verbose"],
        "momentum": [Interval(Real, 0, 1, closed="both")],
        "n_iter_no_change": [_COUNT, Options(Real, {math.inf})],
        "scoring": [str, callable, None],
        "callbacks": [list, tuple, None],
        "device": [str],
        "n_jobs": [Integral, None],
    }

    def _get_hidden_sizes(self) -> list[int]:
        value = self.hidden_layer_sizes
        sizes = list(value) if isinstance(value, Iterable) else [value]
        if any(isinstance(size, Real) and size <= 0 for size in sizes):
            raise ValueError(f"hidden_layer_sizes must be > 0, got {sizes}.")
        if not all(isinstance(size, Integral) for size in sizes):
            raise TypeError(f"hidden_layer_sizes must be integers, not {sizes}.")
        return sizes

    def _get_hidden_activations(self) -> Activations:
        def convert_name(choice: Any) -> Any:
            return "sigmoid" if choice == "logistic" else choice

        activation = self.activation
        return list(map(convert_name, activation)) if isinstance(activation, list | tuple) else convert_name(activation)

    def _create_fit_options(self) -> dict[str, Any]:
        """Return the arguments of `Network.fit` that do not depend on the data."""
        validate_callbacks(self.callbacks or ())
        if isinstance(self.scoring, str):
            sklearn.metrics.get_scorer(self.scoring)  # Rejects an unknown name.
        is_adaptive = self.solver == "sgd" and self.learning_rate == "adaptive"
        return {
            "optimizer": self._create_optimizer(),
            "schedule": self._create_schedule(),
            "stopping": EarlyStopping(
                self.n_iter_no_change, self.tol, _ADAPTIVE_DIVISOR if is_adaptive else None, bool(self.early_stopping)
            ),
            "dropout": self.dropout,
            "decoupled_weight_decay": self.decoupled_weight_decay,
            "clip_norm": self.clip_norm,
            "progress": bool(self.progress),
        }

    def _create_optimizer(self) -> Optimizer | LBFGS:
        if self.solver == "lbfgs":
            return LBFGS(self.tol, max_evaluations=self.max_fun)
        if self.solver == "adam":
            return Adam(self.learning_rate_init, self.beta_1, self.beta_2, self.epsilon)
        if self.solver == "sgd":
            momentum = min(self.momentum, math.nextafter(1, 0))  # scikit-learn allows 1 itself.
            return SGD(self.learning_rate_init, momentum, bool(self.nesterovs_momentum))
        return OPTIMIZERS[self.solver](self.learning_rate_init)

    def _create_schedule(self) -> Schedule | None:
        if self.learning_rate == "invscaling" and self.solver == "sgd":
            return InverseScaling(self.power_t)
        if self.learning_rate != "cosine" or self.solver == "lbfgs":
            return None
        if self.schedule_epochs is None and self.warm_start:
            raise ValueError("With warm_start, the cosine spans several fits. Set schedule_epochs to their total.")
        epochs = self.schedule_epochs or self.max_iter
        if self.warmup_epochs >= epochs:
            raise ValueError(f"warmup_epochs must be below the schedule's {epochs} epochs, not {self.warmup_epochs}.")
        return Cosine(epochs, self.warmup_epochs)
