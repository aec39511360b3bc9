"""The parameters of autoencoders and transcoders, their validation, and the architecture that they define."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils._param_validation import Interval, StrOptions

from deltaprop.estimators.autoencoder.outliers import OUTLIER_FACTOR
from deltaprop.estimators.checks import check_metadata
from deltaprop.formulas.activations import Identity, ReLU, Sigmoid
from deltaprop.formulas.costs import Quadratic
from deltaprop.formulas.sparsity import KL, SPARSITIES, SparseActivation, TopK
from deltaprop.layers.autoencoder import Autoencoder, create_autoencoder
from deltaprop.training.callbacks import Callback, validate_callbacks

_COUNT = Interval(Integral, 1, None, closed="left")
_LATENTS_PER_INPUT, _LATENTS_PER_K = 8, 4


@dataclass(eq=False, repr=False)
class DictionaryParameters(BaseEstimator):  # type: ignore[misc]
    """The constructor parameters of both estimators. `SparseAutoencoder` documents them."""

    n_latents: int | None = None
    sparsity: KL | SparseActivation = TopK()  # noqa: RUF009
    _: KW_ONLY
    batch_size: int | None = None
    max_iter: int | None = None
    max_rows: int | None = None
    learning_rate: float | None = None
    warmup_steps: int = 20
    weight_decay: float = 0.0
    scale_inputs: bool | str = "auto"
    dead_after: int | None = 100_000
    load_balancing: float = 0.8
    log_every: int = 100
    callbacks: Sequence[Callback] | None = None
    metadata: dict[str, Any] | None = None
    warm_start: bool = False
    random_state: int | np.random.RandomState | None = None
    progress: bool | None = None
    dtype: Any = "float32"
    device: str = "cpu"
    n_jobs: int | None = None

    _has_targets: ClassVar[bool]
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "n_latents": [_COUNT, None],
        "sparsity": [*SPARSITIES.values()],
        "batch_size": [_COUNT, None],
        "max_iter": [_COUNT, None],
        "max_rows": [_COUNT, None],
        "learning_rate": [Interval(Real, 0, math.inf, closed="left"), None],
        "warmup_steps": [Interval(Integral, 0, None, closed="left")],
        "weight_decay": [Interval(Real, 0, math.inf, closed="left")],
        "scale_inputs": ["boolean", StrOptions({"auto"})],
        "dead_after": [_COUNT, None],
        "load_balancing": [Interval(Real, 0, 1, closed="both")],
        "log_every": [_COUNT],
        "callbacks": [list, tuple, None],
        "metadata": [dict, None],
        "warm_start": ["boolean"],
        "random_state": ["random_state"],
        "progress": ["boolean", None],
        "dtype": [StrOptions({"float32", "float64"}), type, np.dtype],
        "device": [str],
        "n_jobs": [Integral, None],
    }

    def _validate_parameters(self) -> None:
        self._validate_params()
        if type(self.sparsity) not in SPARSITIES.values():
            name = type(self.sparsity).__name__
            raise ValueError(f"sparsity must be one of {', '.join(SPARSITIES)}. A saved {name} could not be loaded.")
        if np.dtype(self.dtype) not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float32 or float64, not {np.dtype(self.dtype)}.")
        validate_callbacks(self.callbacks or ())
        check_metadata(self.metadata)

    @property
    def _scales_inputs(self) -> bool:
        return not isinstance(self.sparsity, KL) if self.scale_inputs == "auto" else bool(self.scale_inputs)

    def _create_architecture(self, width: int, latent_count: int | None = None, target_width: int = 0) -> Autoencoder:
        sparsity, options = self.sparsity, vars(self)
        if isinstance(sparsity, KL):
            latent_count = latent_count or self.n_latents or max(width // 2, 1)
            activations = Sigmoid(), Sigmoid() if options["decoder"] == "sigmoid" else Identity()
        else:
            latent_count = (
                latent_count or self.n_latents or max(_LATENTS_PER_INPUT * width, _LATENTS_PER_K * (sparsity.k or 1))
            )
            activations = ReLU(), Identity()  # type: ignore[assignment]
            if (sparsity.k or 0) > latent_count:
                raise ValueError(f"sparsity={sparsity} requires k <= n_latents, but n_latents={latent_count}.")
        sizes = int(width), int(latent_count), int(target_width if self._has_targets else width)
        return create_autoencoder(
            sizes,
            activations,
            Quadratic(),
            np.dtype(self.dtype),
            scales_input=True,
            sparsity=sparsity,
            outlier_length=OUTLIER_FACTOR * math.sqrt(width) if self._scales_inputs else math.inf,
            has_targets=self._has_targets,
            skip_connection=bool(options.get("skip_connection")),
        )


@dataclass(eq=False, repr=False, kw_only=True)
class AutoencoderParameters(DictionaryParameters):
    """Adds the parameters that apply to KL."""

    decoder: str = "linear"
    solver: str = "auto"
    tol: float = 1e-7

    _has_targets: ClassVar[bool] = False
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = DictionaryParameters._parameter_constraints | {
        "decoder": [StrOptions({"linear", "sigmoid"})],
        "solver": [StrOptions({"auto", "adam", "lbfgs"})],
        "tol": [Interval(Real, 0, math.inf, closed="left")],
    }

    def _validate_parameters(self) -> None:
        super()._validate_parameters()
        if not isinstance(self.sparsity, KL) and (self.decoder == "sigmoid" or self.solver == "lbfgs"):
            name = type(self.sparsity).__name__
            raise ValueError(f"decoder='sigmoid' and solver='lbfgs' require KL sparsity, not {name}.")
        if self.decoder == "sigmoid" and self._scales_inputs:
            raise ValueError("decoder='sigmoid' outputs values from 0 to 1, so it requires scale_inputs=False.")
        if self.solver == "lbfgs" and (self.batch_size or self.max_rows):
            raise ValueError("solver='lbfgs' is full-batch, so batch_size and max_rows must be None.")


@dataclass(eq=False, repr=False)
class TranscoderParameters(DictionaryParameters):
    skip_connection: bool = False

    solver: ClassVar[str] = "adam"
    _has_targets: ClassVar[bool] = True
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = DictionaryParameters._parameter_constraints | {
        "skip_connection": ["boolean"]
    }

    def _validate_parameters(self) -> None:
        super()._validate_parameters()
        if isinstance(self.sparsity, KL):
            names = ", ".join(name for name in SPARSITIES if name != "KL")
            raise ValueError(f"A Transcoder does not support sparsity={self.sparsity}: expected one of {names}.")
