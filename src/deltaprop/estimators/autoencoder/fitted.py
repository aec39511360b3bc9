"""The attributes and inference methods of a fitted autoencoder or transcoder."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.utils.validation import check_is_fitted, validate_data

from deltaprop.analysis.gradient_check import GradientCheck, check_engine_gradients
from deltaprop.analysis.validation import validate_network
from deltaprop.backends import DEVICES
from deltaprop.backends.ops import Array
from deltaprop.estimators.autoencoder.fitting import read_all_rows
from deltaprop.estimators.autoencoder.outliers import REFERENCE_ROW_COUNT, OutlierBoundary
from deltaprop.estimators.autoencoder.parameters import DictionaryParameters
from deltaprop.estimators.autoencoder.results import (
    Reconstruction,
    TopRows,
    evaluate_blocks,
    find_top_rows,
    get_targets,
)
from deltaprop.estimators.autoencoder.validation import (
    create_samples,
    open_activations,
    validate_finite_output,
    validate_magnitude,
    warn_if_target_matrix,
)
from deltaprop.estimators.autoencoder.weights import DataScaling, DictionaryWeights, compute_raw_weights
from deltaprop.files.activations import Activations
from deltaprop.files.tensors import convert_to_array, upcast_bfloat16
from deltaprop.formulas.sparsity import KL
from deltaprop.layers.architecture import Architecture
from deltaprop.layers.autoencoder import Autoencoder
from deltaprop.training.arguments import create_input_scaling
from deltaprop.training.autoencoding import AutoencoderEngine
from deltaprop.training.engine import Engine, Gradient
from deltaprop.training.history import History
from deltaprop.training.network import Network
from deltaprop.training.samples import Samples
from deltaprop.training.state import DataCursor, TrainableModel
from deltaprop.validation import validate_choice, validate_integer, validate_n_jobs

_GRADIENT_CHECK_ROW_COUNT = 256


def _create_weight_property(name: str, doc: str) -> Any:
    return property(lambda model: getattr(model._get_raw_weights(), name), doc=doc)


class FittedDictionary(DictionaryParameters):
    _model: TrainableModel
    _cached_weights: tuple[int, DictionaryWeights] | None = None  # With the step count that they belong to.

    encoder_ = _create_weight_property("encoder", "(latents, width): z = X @ encoder_.T + encoder_bias_.")
    encoder_bias_ = _create_weight_property("encoder_bias", "(latents,)")
    threshold_ = _create_weight_property("threshold", "(latents,): a latent is active only if z exceeds this.")
    components_ = _create_weight_property(
        "components", "(latents, output width): a linear decoder outputs latents @ components_ + decoder_bias_."
    )
    decoder_bias_ = _create_weight_property("decoder_bias", "(output width,)")
    skip_weights_ = _create_weight_property(
        "skip_weights", "(output width, width): a skip connection adds X @ skip_weights_.T. None if there is none."
    )

    def __sklearn_is_fitted__(self) -> bool:
        return "_model" in vars(self)

    def _get_engine(self) -> AutoencoderEngine:
        """Return the engine, with the current `device` and `n_jobs` applied."""
        check_is_fitted(self)
        engine = self._model.engine
        assert isinstance(engine, AutoencoderEngine)
        if (engine.device_name, engine.n_jobs) != (self.device, self.n_jobs):
            device = validate_choice("device", self.device, DEVICES)
            self._model.engine = engine = replace(engine, device_name=device, n_jobs=validate_n_jobs(self.n_jobs))
        return engine

    @property
    def _net(self) -> Autoencoder:
        return self._get_engine().net

    @property
    def _parameters(self) -> dict[str, Array]:
        return self._model.get_host_state().parameters

    @property
    def _cursor(self) -> DataCursor:
        return self._model.train_state.cursor

    @property
    def history_(self) -> History:
        """An entry for every `log_every` steps, and for the end of each `fit`."""
        check_is_fitted(self)
        return self._model.history

    def _get_raw_weights(self) -> DictionaryWeights:
        net = self._net
        if not self._cached_weights or self._cached_weights[0] != self._cursor.steps:
            self._cached_weights = (
                self._cursor.steps,
                compute_raw_weights(net, self._parameters, DataScaling.from_model(self._model)),
            )
        return self._cached_weights[1]

    @property
    def _n_features_out(self) -> int:
        return self._net.sizes[1]

    def _select_targets(self, X: Any, y: Any) -> Any:
        if self._has_targets:
            return y
        warn_if_target_matrix(X, y)
        return None

    def _validate_features(self, X: Any, data: Activations, reset: bool = False) -> None:
        """scikit-learn validates only the feature names and the feature count."""
        template = X if hasattr(X, "columns") else np.empty((0, data.width))
        validate_data(self, template, reset=reset, skip_check_array=True)

    def _validate_targets(self, data: Activations, reset: bool = False) -> None:
        if not self._has_targets:
            return
        if not data.target_width:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None. Pass y, or give X targets: "
                "Activations has targets and target_key, and ModelActivations has target_hook."
            )
        if not reset and data.target_width != (width := self._net.sizes[2]):
            raise ValueError(f"y has width {data.target_width}, but the model was fitted on targets of width {width}.")

    def _validate_inputs(self, X: Any, y: Any = None) -> Activations:
        check_is_fitted(self)
        data = open_activations(X, y)
        self._validate_features(X, data)
        return data

    def _validate_pairs(self, X: Any, y: Any) -> Activations:
        """Return the inputs, with their targets for a transcoder."""
        data = self._validate_inputs(X, self._select_targets(X, y))
        self._validate_targets(data)
        return data

    def _create_samples(self, data: Activations, rows: Array, with_targets: bool = True) -> Samples:
        return validate_magnitude(create_samples(data, rows, with_targets and self._has_targets), self._model)

    def _iter_blocks(self, data: Activations, with_targets: bool = False) -> Iterator[Samples]:
        return (self._create_samples(data, rows, with_targets) for rows in data.blocks())

    def _iter_latent_blocks(self, X: Any) -> Iterator[Any]:
        return self._encode_blocks(self._validate_inputs(X))

    def _encode_blocks(self, data: Activations) -> Iterator[Any]:
        blocks, engine = self._iter_blocks(data), self._get_engine()
        if isinstance(engine.net.sparsity, KL):
            for samples in blocks:
                latents = engine.predict(self._parameters, samples, layer=0)
                validate_finite_output("latents", latents)
                yield latents
            return
        for codes in engine.iter_sparse_codes(self._parameters, blocks):
            with np.errstate(over="ignore"):
                codes.data *= DataScaling.from_model(self._model).outputs.scale
            validate_finite_output("latents", codes.data)
            yield codes

    def transform(self, X: Any, *, keep_shape: bool = False) -> Any:
        """Encode the rows.

        Args:
            X: Inputs, in any format that `fit` accepts.
            keep_shape: Whether to return a dense array with the leading axes of `X`, such as (sequences, positions).
                A row that `mask` or `skip` drops has zeros.

        Returns:
            The latents, (rows, latents): a SciPy CSR array, or a dense array under KL.

        Raises:
            ValueError: If `X` is invalid or the model is not fitted.
        """
        data = self._validate_inputs(X)
        latents, *blocks = self._encode_blocks(data)
        is_sparse = sparse.issparse(latents)
        if blocks:
            latents = sparse.vstack([latents, *blocks], format="csr") if is_sparse else np.vstack([latents, *blocks])
        return data.restore_shape(latents.toarray() if is_sparse else latents) if keep_shape else latents

    def inverse_transform(self, X: Any) -> Array:
        """Decode latents.

        Args:
            X: (rows, latents) or (sequences, positions, latents): a sparse matrix, an array or a tensor.

        Returns:
            The outputs, with the leading axes of `X`. They lack a skip connection's term, which `predict` adds.

        Raises:
            ValueError: If `X` is invalid or the model is not fitted.
        """
        net, scaling = self._net, DataScaling.from_model(self._model)
        if hasattr(X, "detach"):
            X = upcast_bfloat16(convert_to_array("X", X))
        shape, latent_count = np.shape(X), net.sizes[1]
        if len(shape) not in (2, 3) or shape[-1] != latent_count:
            raise ValueError(
                f"X has shape {shape}, but latents must have shape (rows, {latent_count}) "
                f"or (sequences, positions, {latent_count})."
            )
        if len(shape) == 3:
            X = (X if sparse.issparse(X) else np.asanyarray(X)).reshape(-1, latent_count)
        decoder = Architecture.from_sizes(net.sizes[1:], net.activations[1:], net.cost, net.dtype, scales_input=True)
        engine = Engine(
            decoder, create_input_scaling(None, scaling.get_latent_scale(net), decoder), self.device, self.n_jobs
        )
        parameters = {f"{name}.0": self._parameters[f"{name}.1"] for name in ("weights", "biases")}
        rows = engine.predict(parameters, Samples.from_inputs(decoder, engine.scaling, X))
        skip_weights = self.skip_weights_ if net.skip_connection else None
        scaling.outputs._replace(mean=scaling.compute_output_offset(skip_weights)).unscale_rows(rows)
        validate_finite_output("reconstructions", rows)
        return rows.reshape(*shape[:-1], -1)

    def evaluate(self, X: Any, y: Any = None) -> Reconstruction:
        """Compute reconstruction metrics, in bounded memory.

        Args:
            X: Inputs, in any format that `fit` accepts. `ModelActivations` adds the metrics of the spliced model.
            y: As for `fit`.

        Returns:
            The explained variance with and without outlier rows, the MSE, L0 and the firing rates.

        Raises:
            ValueError: If the data is invalid or the model is not fitted.
        """
        data = self._validate_pairs(X, y)
        return data.extend_evaluation(self, self._evaluate_rows(data))

    def _evaluate_rows(self, data: Activations) -> Reconstruction:
        self._get_engine()  # Applies the current `device` and `n_jobs`.
        self._validate_targets(data)
        boundary = OutlierBoundary.from_rows(get_targets(self._create_samples(data, data.sample(REFERENCE_ROW_COUNT))))
        result = evaluate_blocks(self._model, self._iter_blocks(data, with_targets=True), boundary)
        validate_finite_output("reconstruction errors", np.array(result.mse))
        return result

    def score(self, X: Any, y: Any = None) -> float:
        """Score the reconstruction.

        Args:
            X: Inputs, in any format that `fit` accepts.
            y: As for `fit`.

        Returns:
            The explained variance.

        Raises:
            ValueError: If the data is invalid or the model is not fitted.
        """
        return self._evaluate_rows(self._validate_pairs(X, y)).explained_variance

    def top_rows(self, X: Any, n: int = 10, latents: ArrayLike | None = None) -> TopRows:
        """Find the top-activating rows of each latent. `Activations.origin` maps a row index to its source.

        Args:
            X: Inputs, in any format that `fit` accepts.
            n: The number of rows for each latent.
            latents: Latent indices. By default, all.

        Returns:
            `.rows` and `.values`, each (latents, n), in descending order and padded with -1 and 0.

        Raises:
            ValueError: If an argument is invalid or the model is not fitted.
        """
        all_indices, n = np.arange(self._net.sizes[1]), validate_integer("n", n, 1)
        blocks = map(sparse.csr_array, self._iter_latent_blocks(X))
        if latents is None:
            return find_top_rows(blocks, len(all_indices), n)
        indices = np.ravel(latents)
        if indices.dtype.kind not in "iu" or not np.isin(indices, all_indices).all():
            raise ValueError(f"latents must be integers from 0 to {all_indices[-1]}, not {latents!r}.")
        return find_top_rows((block[:, indices] for block in blocks), len(indices), n)

    def gradient(self, X: Any, y: Any = None) -> Gradient:
        """Differentiate the objective, which includes the sparsity penalty and weight decay.

        Args:
            X: Inputs, in any format that `fit` accepts.
            y: As for `fit`.

        Returns:
            J and its gradient, for the scaled inputs and parameters that training uses.

        Raises:
            ValueError: If `X` is invalid or the model is not fitted.
        """
        data = self._validate_pairs(X, y)
        samples = self._create_samples(data, read_all_rows(data))
        return self._get_engine().compute_gradient(self._parameters, samples, self.weight_decay)

    def check_gradients(self, X: Any, y: Any = None) -> GradientCheck:
        """Compare the gradient with finite differences, on at most 256 rows.

        Args:
            X: Inputs, in any format that `fit` accepts.
            y: As for `fit`.

        Returns:
            The same report as `deltaprop.check_gradients`.

        Raises:
            ValueError: If `X` is invalid or the model is not fitted.
        """
        data = self._validate_pairs(X, y)
        samples = self._create_samples(data, data.sample(_GRADIENT_CHECK_ROW_COUNT))
        return check_engine_gradients(self._get_engine(), self._parameters, samples, self.weight_decay)

    def to_network(self, head: Network | None = None) -> Network:
        """Create a `Network` whose first layer is a copy of the encoder.

        Under KL that layer outputs the latents. Otherwise it outputs ReLU(z - threshold), without top-k selection.

        Args:
            head: A network on the latents, whose layers are copied after the encoder.

        Returns:
            The new network.

        Raises:
            ValueError: If `head` has another input size or scales its inputs.
        """
        net, weights = self._net, self._get_raw_weights()
        sizes, activations, cost, classes = list(net.sizes[:2]), [net.activations[0]], None, None
        matrices, biases = [weights.encoder], [weights.encoder_bias - weights.threshold]
        if head is not None:
            validate_network("head", head)
            if not head.architecture.is_mlp:
                raise ValueError(f"head must be a chain of dense layers with biases, none frozen, not {head!r}.")
            if head.sizes[0] != sizes[1] or head.input_scale is not None:
                raise ValueError(f"head must take {sizes[1]} latents as inputs, with no input_shift or input_scale.")
            sizes, activations = [*sizes, *head.sizes[1:]], [*activations, *head.architecture.activations]
            matrices, biases = [*matrices, *head.weights], [*biases, *head.biases]
            cost, classes = head.architecture.cost, head.classes
        network = Network(
            sizes, activations[:-1], activations[-1], cost, classes=classes,
            init="zeros", dtype=net.dtype, seed=0, device=self.device, n_jobs=self.n_jobs,
        )  # fmt: skip
        network.weights, network.biases = matrices, biases
        return network
