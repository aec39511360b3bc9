"""The base of `SparseAutoencoder` and `Transcoder`: initialization, training and serialization."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import asdict, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if

from deltaprop.backends import DEVICES
from deltaprop.backends.ops import Array
from deltaprop.estimators.autoencoder.fitted import FittedDictionary
from deltaprop.estimators.autoencoder.fitting import fit_autoencoder
from deltaprop.estimators.autoencoder.outliers import REFERENCE_ROW_COUNT
from deltaprop.estimators.autoencoder.validation import open_activations, validate_weights
from deltaprop.estimators.autoencoder.weights import (
    DataScaling,
    Scaling,
    convert_to_parameters,
    create_initial_parameters,
    normalize_components,
)
from deltaprop.files.activations import Activations
from deltaprop.formulas.activations import Sigmoid
from deltaprop.formulas.sparsity import KL, SPARSITIES
from deltaprop.layers.autoencoder import Autoencoder
from deltaprop.serialization.codec import SerializableModel
from deltaprop.serialization.values import decode_value, encode_value
from deltaprop.training import saving
from deltaprop.training.autoencoding import AutoencoderEngine
from deltaprop.training.distributed import ProcessGroup, get_process_group, write_on_rank_zero
from deltaprop.training.locking import get_training_lock
from deltaprop.training.state import DataCursor, TrainableModel, TrainState
from deltaprop.training.synchronization import describe_options
from deltaprop.training.trainer import DivergenceError
from deltaprop.validation import validate_choice, validate_n_jobs

_UNSAVED_PARAMETERS = ("sparsity", "dtype", "callbacks", "device", "n_jobs")
_FITTED_OPTIONS = ("decoder", "scale_inputs", "skip_connection")
_RANK_LOCAL_PARAMETERS = ("random_state", "callbacks", "metadata", "progress", "device", "n_jobs")


class SparseDictionary(SerializableModel, ClassNamePrefixFeaturesOutMixin, TransformerMixin, FittedDictionary):  # type: ignore[misc]
    """An encoder to sparse latents, and a decoder. A subclass adds its constructor parameters."""

    _excluded_attributes = "_model", "_cached_weights", "_iterator_source"
    _write_archive = write_on_rank_zero
    _iterator_source: tuple[Any, Any, Activations] | None = (
        None  # The last fit's X and y, and the reader with their rows.
    )
    activation_settings_: dict[str, Any]

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train from new weights or, with `warm_start`, from the current ones.

        Invalid data in an array leaves the model unchanged. After an invalid shard or batch, Ctrl-C or divergence,
        the model keeps its last committed state, which `warm_start` resumes. The next fit on the same iterator
        starts with the rows that this one read and did not train on.

        Args:
            X: An array, a data frame, file paths, an iterable of batches, or `Activations`.
            y: A transcoder's targets, in any of those formats, or None if `X` is `Activations` with targets.
                An autoencoder ignores it, with a warning if it is a matrix of floats.

        Returns:
            The estimator.

        Raises:
            ValueError: If a parameter or the data is invalid.
            DivergenceError: If the cost overflows.
        """
        with get_training_lock(self):
            return self._fit(X, self._select_targets(X, y), incremental=False)

    def _supports_partial_fit(self) -> bool:
        return getattr(self, "solver", None) != "lbfgs"

    @available_if(_supports_partial_fit)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Train for one more epoch, on these rows. The first call fits the input scaling.

        Args:
            X: Inputs, in any format that `fit` accepts.
            y: As for `fit`.

        Returns:
            The estimator.

        Raises:
            ValueError: If a parameter or the data is invalid.
            DivergenceError: If the cost overflows.
        """
        with get_training_lock(self):
            return self._fit(X, self._select_targets(X, y), incremental=True)

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Call `fit`, then `transform`.

        Args:
            X: Inputs, in any format that `fit` accepts except an iterator.
            y: As for `fit`.

        Returns:
            The latents, as from `transform`.

        Raises:
            ValueError: If a parameter or the data is invalid.
            DivergenceError: If the cost overflows.
        """
        with get_training_lock(self):
            y = self._select_targets(X, y)
            data = self._open_source(X, y)
            if not data.repeatable:
                raise ValueError("fit_transform reads X twice, but X is an iterator. Call fit, then transform.")
            if not hasattr(X, "columns"):  # A data frame has the feature names.
                X, y = data, None
            return self.fit(X, y).transform(X)

    def _open_source(self, X: Any, y: Any) -> Activations:
        """A stream keeps its reader between fits."""
        if self._iterator_source and X is self._iterator_source[0] and y is self._iterator_source[1]:
            reader = self._iterator_source[2]
            if reader.has_unused_rows or _is_single_pass(X) or _is_single_pass(y):
                return reader
        data = open_activations(X, y)
        if data is not X and data.n_rows is None:
            self._iterator_source = X, y, data
        else:
            self.__dict__.pop("_iterator_source", None)
        return data

    def _fit(self, X: Any, y: Any, incremental: bool) -> Self:
        before, is_first_fit = dict(vars(self)), not (self.__sklearn_is_fitted__() and (incremental or self.warm_start))
        steps = 0 if is_first_fit else self._cursor.steps
        try:
            with get_process_group() as group:
                self._validate_parameters()
                data = self._open_source(X, y)
                self._validate_features(X, data, reset=is_first_fit)
                self._validate_targets(data, reset=is_first_fit)
                if is_first_fit:
                    self._initialize_from_data(data, group)
                else:
                    self._prepare_warm_start(data)
                self._record_provenance(data)
                if group.size > 1:
                    options = describe_options(self.get_params(deep=False), *_RANK_LOCAL_PARAMETERS)
                    group.check_ranks_match(options | {"the number of rows": data.n_rows} | asdict(self._cursor))
                fit_autoencoder(self, data, incremental, group)
        except BaseException as error:
            keeps_model = isinstance(error, DivergenceError | KeyboardInterrupt)
            has_started = "_model" in vars(self) and self._model is not before.get("_model")
            if not (has_started and (keeps_model or self._cursor.steps > steps)):
                if self._iterator_source:
                    before["_iterator_source"] = self._iterator_source
                self.__dict__.clear()
                self.__dict__.update(before)
            raise
        return self

    def _record_provenance(self, data: Activations) -> None:
        """The data's metadata takes precedence, so that a refit on another hook is not exported under the old name."""
        positions = {"seqpos_slice": [data.first_position, None]} if data.first_position else {}
        self.activation_settings_ = {**self.activation_settings_, **positions, **data.activation_settings}
        if data.metadata:
            entries = {key: value for key, value in data.metadata.items() if self._has_targets or key != "target_hook"}
            self.metadata = (self.metadata or {}) | entries

    def _initialize_from_data(self, data: Activations, group: ProcessGroup) -> None:
        net = self._create_architecture(data.width, None, data.target_width)
        seed = group.broadcast_object(int(check_random_state(self.random_state).randint(1 << 31)))
        scaling, centered_rows = self._fit_scaling(net, data), None
        # Random directions relate no input to a target. The initial thresholds of sparsities without a k assume them.
        if net.has_targets and self._scales_inputs and getattr(net.sparsity, "k", None):
            x, y = data.split_rows(data.sample(REFERENCE_ROW_COUNT))
            centered_rows = x - scaling.inputs.mean, y - scaling.outputs.mean
        parameters = create_initial_parameters(net, np.random.default_rng(seed), centered_rows)
        self._create_model(net, parameters, scaling, seed)
        self.activation_settings_ = {}

    def _prepare_warm_start(self, data: Activations) -> None:
        old = self._net
        net = self._create_architecture(data.width, self.n_latents or old.sizes[1], data.target_width)
        if net.replace_sparsity(old.sparsity) != old or type(net.sparsity) is not type(old.sparsity):
            raise ValueError(
                f"The model was fitted with {old.sizes[1]} latents, {type(old.sparsity).__name__}, {old.dtype}, its "
                f"{' and its '.join(self._get_fitted_options(old))}, which cannot change. "
                "To reinitialize, call fit with warm_start=False."
            )
        if self._cursor.steps and net.parameters_by_name.keys() != old.parameters_by_name.keys():
            raise ValueError(
                f"The model was fitted with {old.sparsity}, and target_l0 cannot change between None and a number. "
                "To reinitialize, call fit with warm_start=False."
            )
        if self._cursor.steps:
            self._model = TrainableModel(replace(self._get_engine(), net=net), self._model.train_state, self.history_)
            return
        # The weights were imported, so the input scaling has not been fitted yet.
        weights, scaling = self._get_raw_weights(), self._fit_scaling(net, data)
        weights = weights if isinstance(net.sparsity, KL) else normalize_components(weights)
        self._create_model(net, convert_to_parameters(net, weights, scaling), scaling, self._cursor.seed)

    def _fit_scaling(self, net: Autoencoder, data: Activations) -> DataScaling:
        is_bounded = isinstance(net.activations[1], Sigmoid)
        if is_bounded and np.abs(data.split_rows(data.sample(REFERENCE_ROW_COUNT))[0] - 0.5).max() > 0.5 + 1e-6:
            raise ValueError("decoder='sigmoid' requires X from 0 to 1. Rescale X, or use decoder='linear'.")
        if not self._scales_inputs:
            return DataScaling.create_identity(net)
        x, y = data.split_rows(data.sample(REFERENCE_ROW_COUNT))
        inputs = Scaling.from_rows("X", x)
        return DataScaling(inputs, Scaling.from_rows("y", y) if net.has_targets else inputs)

    def _create_model(self, net: Autoencoder, parameters: dict[str, Array], scaling: DataScaling, seed: int) -> None:
        device = validate_choice("device", self.device, DEVICES)
        engine = AutoencoderEngine(net, scaling.create_vectors(net), device, validate_n_jobs(self.n_jobs))
        state = TrainState.create_initial(parameters, np.random.default_rng(seed)).replace(cursor=DataCursor(seed))
        self._model = TrainableModel(engine, state)
        self._cached_weights, self.n_features_in_, self.n_iter_ = None, net.sizes[0], 0

    def _import_weights(self, *arrays: ArrayLike | None) -> Self:
        """Implement `from_weights`. `arrays` are in the order of `DictionaryWeights`."""
        self._validate_parameters()
        weights = validate_weights(arrays, np.dtype(self.dtype), self._has_targets)
        self.n_latents, width = weights.encoder.shape
        net = self._create_architecture(width, None, len(weights.decoder_bias))
        scaling = DataScaling.create_identity(net)
        self._create_model(net, convert_to_parameters(net, weights, scaling), scaling, 0)
        self.activation_settings_ = {}
        return self

    def _get_fitted_options(self, net: Autoencoder) -> dict[str, Any]:
        """Return the constructor arguments that `net` was created with. `set_params` may have changed them since."""
        decoder = "sigmoid" if isinstance(net.activations[1], Sigmoid) else "linear"
        options = {"skip_connection": net.skip_connection} if net.has_targets else {"decoder": decoder}
        return {**options, "scale_inputs": net.outlier_length < np.inf}

    def state(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Export everything except `callbacks`, `device` and `n_jobs`.

        Returns:
            A JSON-compatible config and named arrays, for `from_state`.

        Raises:
            NotFittedError: If the model is not fitted.
        """
        net, scaling = self._net, DataScaling.from_model(self._model)
        config, arrays = saving.serialize_state(net, self._model.get_host_state(), self.history_)
        parameters = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in _UNSAVED_PARAMETERS}
        config |= {
            "sizes": list(net.sizes if net.has_targets else net.sizes[:2]),
            "sparsity": {"type": type(net.sparsity).__name__, **vars(net.sparsity)},
            **self._get_fitted_options(net),
            "dtype": net.dtype.name,
            "parameters": {name: encode_value(value) for name, value in parameters.items()},
            "feature_names": encode_value(getattr(self, "feature_names_in_", None)),
            "activation_settings": deepcopy(self.activation_settings_),
            "n_iter": self.n_iter_,
        }
        return config, arrays | scaling.to_arrays(net)

    @classmethod
    def from_state(
        cls, config: Mapping[str, Any], arrays: Mapping[str, Array], *, device: str = "cpu", n_jobs: int | None = None
    ) -> Self:
        """Restore a model from the result of `state`.

        Args:
            config: The config from `state`.
            arrays: The arrays from `state`.
            device: "cpu", "cuda" or "numpy".
            n_jobs: The maximum number of threads.

        Returns:
            The model.

        Raises:
            ValueError: If the arrays do not match the config.
        """
        sparsity_options = dict(config["sparsity"])
        if (sparsity_type := sparsity_options.pop("type")) not in SPARSITIES:
            raise ValueError(
                f"The model uses the sparsity {sparsity_type!r}, which this deltaprop does not have. Upgrade it."
            )
        parameters = {name: decode_value(value, []) for name, value in config["parameters"].items()}
        parameters |= {"sparsity": SPARSITIES[sparsity_type](**sparsity_options)}
        model = cls(**parameters, dtype=config["dtype"], device=device, n_jobs=n_jobs)
        fitted_options = {field.name: config[field.name] for field in fields(model) if field.name in _FITTED_OPTIONS}
        net = replace(model, **fitted_options)._create_architecture(*config["sizes"])
        model._create_model(net, {}, DataScaling.from_arrays(net, arrays), 0)
        model._model.train_state, model._model.history = saving.deserialize_state(net, config, arrays)
        if not all(np.isfinite(values).all() for values in model._parameters.values()):
            raise ValueError(f"The stored weights of the {cls.__name__} contain NaN or infinity.")
        model.activation_settings_ = dict(config["activation_settings"])
        model.n_iter_ = config["n_iter"]
        if config["feature_names"]:
            model.feature_names_in_ = decode_value(config["feature_names"], [])
        return model

    def _get_restore_options(self) -> dict[str, Any] | None:
        return {} if self.__sklearn_is_fitted__() else None


def _is_single_pass(source: Any) -> bool:
    return isinstance(source, Iterator) or (isinstance(source, Activations) and not source.repeatable)
