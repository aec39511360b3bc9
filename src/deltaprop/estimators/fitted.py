"""The fitted attributes, prediction and serialization that both MLP estimators share."""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import fields
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from deltaprop.backends.ops import Array
from deltaprop.estimators import inputs
from deltaprop.estimators.labels import Labels
from deltaprop.estimators.parameters import MLPParameters
from deltaprop.estimators.rows import Rows
from deltaprop.estimators.weights import LayerList
from deltaprop.serialization.codec import SerializableModel
from deltaprop.serialization.values import encode_value
from deltaprop.training.distributed import write_on_rank_zero
from deltaprop.training.network import Network

FITTED_ATTRIBUTES = (
    "n_features_in_",
    "feature_names_in_",
    "n_iter_",
    "t_",
    "loss_",
    "best_loss_",
    "best_validation_score_",
)
"""The fitted attributes that neither the network nor the labels store."""

_SAVED_ATTRIBUTES = (*FITTED_ATTRIBUTES, "_stream_mean_weight", "_stream_row_count")
_UNSAVED_PARAMETERS = ("callbacks", "device", "n_jobs")
_OUTPUTS_PER_BLOCK = 1 << 18
_MIN_BLOCK_ROWS = 2048


class FittedMLP(SerializableModel, MLPParameters):
    """The weights and the curves are views of `network_`, so they cannot disagree with it."""

    network_: Network
    _rows: Rows
    _excluded_attributes = "network_", "_rows", "_labels", "_checked"
    _write_archive = write_on_rank_zero

    def __sklearn_is_fitted__(self) -> bool:
        return "network_" in vars(self)

    def _get_network(self) -> Network:
        """Return `network_`, with the current `device` and `n_jobs` applied."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        network = self.network_
        if network.engine.n_jobs != self.n_jobs or network.engine.device_name != self.device:
            network.n_jobs, network.device = self.n_jobs, self.device
        return network

    def _validate_assignable(self, name: str) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(
                f"{name} can be assigned only once the model is fitted. Call fit or partial_fit first, or set up "
                "scikit-learn's class by hand and convert it with deltaprop.from_sklearn."
            )

    @property
    def coefs_(self) -> list[Array]:
        """Each layer's (fan_in, fan_out) weights."""
        return LayerList("coefs_", self._get_network().weights)

    @coefs_.setter
    def coefs_(self, values: Iterable[ArrayLike]) -> None:
        self._validate_assignable("coefs_")
        self.coefs_[:] = values  # type: ignore[assignment]

    @property
    def intercepts_(self) -> list[Array]:
        """Each layer's biases."""
        return LayerList("intercepts_", self._get_network().biases)

    @intercepts_.setter
    def intercepts_(self, values: Iterable[ArrayLike]) -> None:
        self._validate_assignable("intercepts_")
        self.intercepts_[:] = values  # type: ignore[assignment]

    @property
    def n_layers_(self) -> int:
        """The number of layers, including the input."""
        return len(self._get_network().sizes)

    @property
    def n_outputs_(self) -> int:
        """The number of units in the last layer."""
        return self._get_network().sizes[-1]

    @property
    def out_activation_(self) -> str:
        """The last layer's activation, by scikit-learn's name for it."""
        return self._get_network().architecture.formula_names[-2].replace("sigmoid", "logistic")

    @property
    def loss_curve_(self) -> list[float]:
        """Each epoch's training loss, with the penalty."""
        return self._get_network().history.objective

    @property
    def validation_scores_(self) -> list[float] | None:
        """The score after each epoch, or None if there was no validation set."""
        return self._get_network().history.validation_score or None

    @property
    def validation_loss_curve_(self) -> list[float] | None:
        """The loss on the validation rows after each epoch, without the penalty."""
        costs, scale = self._get_network().history.validation_cost, self._create_penalty().cost_scale
        return [scale * cost for cost in costs] or None

    def hidden_activations(self, X: ArrayLike, layer: int = -1) -> Array:
        """Run the forward pass up to a hidden layer.

        Args:
            X: Inputs of shape (rows, features), dense or sparse.
            layer: The index among the hidden layers.

        Returns:
            That layer's activations, (rows, units).

        Raises:
            ValueError: If `X` or `layer` is invalid, or the model is not fitted.
        """
        n_hidden = self.n_layers_ - 2
        if not -n_hidden <= layer < n_hidden:
            raise ValueError(f"The model has {n_hidden} hidden layers, so there is no layer {layer}.")
        return self._apply(X, lambda network, x: network.predict(x, layer % n_hidden))

    def jacobian(self, X: ArrayLike) -> Array:
        """Differentiate the outputs with respect to the inputs. A classifier's outputs are probabilities.

        Args:
            X: Inputs of shape (rows, features), dense or sparse.

        Returns:
            ∂output/∂X, of shape (rows, n_outputs_, features).

        Raises:
            ValueError: If the data is invalid or the model is not fitted.
        """
        return self._apply(X, Network.jacobian)

    def _predict(self, X: ArrayLike, postprocess: Callable[[Array], Array], *, promote: bool) -> Array:
        """Return `postprocess(outputs)`, computed in blocks. With `promote`, NumPy's type promotion applies."""

        def predict_blocks(network: Network, x: Any) -> Array:
            n_rows, block = x.shape[0], max(_OUTPUTS_PER_BLOCK // network.sizes[-1], _MIN_BLOCK_ROWS)
            first = postprocess(network.predict(x if n_rows <= block else x[:block]))
            dtype = np.promote_types(first.dtype, x.dtype) if promote else first.dtype
            if n_rows <= block:
                return first.astype(dtype, copy=False)
            result = np.empty((n_rows, *first.shape[1:]), dtype)
            result[:block] = first
            for start in range(block, n_rows, block):
                try:
                    outputs = network.predict(x[start : start + block])
                except ValueError:  # Its row index is relative to the block, so raise it again from row 0.
                    outputs = None
                if outputs is None:
                    outputs = network.predict(x[: start + block])[start:]
                result[start : start + block] = postprocess(outputs)
            return result

        return self._apply(X, predict_blocks)

    def _apply(self, X: ArrayLike, function: Callable[[Network, Any], Array]) -> Array:
        network = self._get_network()
        x = inputs.validate_inputs(self, X)
        try:
            return function(network, x)
        except ValueError:
            inputs.raise_if_non_finite(self, X=x)
            raise

    def state(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Export `network_`, the parameters and the fitted attributes.

        Returns:
            A config of Python values and named arrays, for `from_state`.

        Raises:
            NotFittedError: If the model is not fitted.
        """
        check_is_fitted(self)
        rows, labels = self._rows, vars(self).get("_labels")
        config, arrays = self.network_.state()
        config["estimator"] = {
            "parameters": {f.name: getattr(self, f.name) for f in fields(self) if f.name not in _UNSAVED_PARAMETERS},
            "attributes": {name: getattr(self, name) for name in _SAVED_ATTRIBUTES if hasattr(self, name)},
            "labels": {f.name: getattr(labels, f.name) for f in fields(labels)} if labels else {},
            "rows": {"random": rows.random, "fraction": rows.fraction},
        }
        return config, arrays | {"rows.order": rows.order, "rows.validation_indices": rows.held_out}

    @classmethod
    def from_state(cls, config: Mapping[str, Any], arrays: Mapping[str, Array], **options: Any) -> Self:
        """Restore a model from the result of `state`.

        Args:
            config: The config from `state`.
            arrays: The arrays from `state`.
            **options: `formulas`, `device` and `n_jobs`, as in `Network.from_state`.

        Returns:
            The model.

        Raises:
            ValueError: If the arrays do not match the config.
        """
        network, sections = Network.from_state(config, arrays, **options), config["estimator"]
        model = cls(**sections["parameters"], device=network.device, n_jobs=network.n_jobs)
        model.__dict__ |= {name: value for name, value in sections["attributes"].items() if name in _SAVED_ATTRIBUTES}
        model.network_ = network
        model._rows = Rows(order=arrays["rows.order"], held_out=arrays["rows.validation_indices"], **sections["rows"])
        if sections["labels"]:
            model.__dict__["_labels"] = Labels(**sections["labels"])
        return model

    def _encode_config(self, config: dict[str, Any]) -> dict[str, Any]:
        sections = config["estimator"]
        if callable(self.scoring):  # `fit` rejects this text, so it cannot silently resume with another metric.
            sections["parameters"]["scoring"] = "a function, which was not saved: set it again"
        encoded = {key: {name: encode_value(value) for name, value in sections[key].items()} for key in sections}
        return config | {"estimator": encoded}

    def _get_restore_options(self) -> dict[str, Any] | None:
        return self.network_._get_restore_options() if self.__sklearn_is_fitted__() else None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy `network_` directly, which is faster than through `state`."""
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__dict__ |= deepcopy({name: value for name, value in vars(self).items() if name != "_checked"}, memo)
        return clone

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
