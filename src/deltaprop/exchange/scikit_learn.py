"""Convert fitted MLPs from and to scikit-learn's classes."""

import copy
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix
from sklearn import neural_network
from sklearn.base import clone
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from deltaprop.estimators.classifier import MLPClassifier
from deltaprop.estimators.fitted import FITTED_ATTRIBUTES
from deltaprop.estimators.labels import Labels
from deltaprop.estimators.regressor import MLPRegressor
from deltaprop.estimators.rows import Rows
from deltaprop.training.history import History

_SKLEARN_ACTIVATIONS = {"identity": "identity", "sigmoid": "logistic", "tanh": "tanh", "relu": "relu"}
_DEFAULT_ATTRIBUTES = {"n_iter_": 0, "t_": 0, "best_loss_": None, "best_validation_score_": None}
_NETWORK_ATTRIBUTES = (
    "coefs_", "intercepts_", "n_layers_", "n_outputs_", "out_activation_", "loss_curve_", "validation_scores_",
)  # fmt: skip


def from_sklearn(model: Any) -> MLPClassifier | MLPRegressor:
    """Convert a scikit-learn MLP. Further training starts with a new optimizer state.

    Args:
        model: A fitted `MLPClassifier` or `MLPRegressor` of scikit-learn.

    Returns:
        deltaprop's estimator, with copies of the parameters, weights and curves.

    Raises:
        TypeError: If `model` has another type.
        ValueError: If it is not fitted, or its `out_activation_` does not match its targets.
    """
    if not isinstance(model, neural_network.MLPClassifier | neural_network.MLPRegressor):
        raise TypeError(
            f"from_sklearn takes scikit-learn's MLPClassifier or MLPRegressor, not {_describe_type(model)}."
        )
    check_is_fitted(model)
    is_classifier = isinstance(model, neural_network.MLPClassifier)
    result = (MLPClassifier if is_classifier else MLPRegressor)(**clone(model).get_params())
    # scikit-learn predicts from the weights and `out_activation_`, which a user may have reassigned.
    sizes = [len(model.coefs_[0]), *map(len, model.intercepts_)]
    if sizes[1:-1] != result._get_hidden_sizes():
        result.hidden_layer_sizes = tuple(sizes[1:-1])
    result.__dict__.update(_DEFAULT_ATTRIBUTES | _copy_attributes(model), n_features_in_=sizes[0])
    if is_classifier:
        result._labels = copy.deepcopy(Labels.from_binarizer(model._label_binarizer))
    else:
        result.set_params(loss=_get_sklearn_loss(model))
    dtype = "float32" if np.asarray(model.coefs_[0]).dtype == np.float32 else "float64"
    result.network_ = result._create_network(result._get_output_spec(np.empty((0, sizes[-1]))), dtype)
    if result.out_activation_ != model.out_activation_:
        raise ValueError(
            f"The model's out_activation_ is {model.out_activation_!r}, but only {result.out_activation_!r} matches "
            "its targets. Use a deltaprop.Network for another output."
        )
    result.coefs_, result.intercepts_ = model.coefs_, model.intercepts_
    result._rows = Rows.create_empty(copy.deepcopy(check_random_state(getattr(model, "_random_state", None))))
    losses, scores = ([*map(float, getattr(model, name, None) or ())] for name in ("loss_curve_", "validation_scores_"))
    result.network_.history = History([np.nan] * len(losses), validation_score=scores, objective=losses)
    return result


def to_sklearn(model: MLPClassifier | MLPRegressor) -> Any:
    """Convert an MLP to scikit-learn's class. Training options that scikit-learn lacks are dropped.

    Args:
        model: A fitted `MLPClassifier` or `MLPRegressor` of deltaprop.

    Returns:
        scikit-learn's estimator, with the same predictions.

    Raises:
        TypeError: If `model` has another type.
        ValueError: If it is not fitted, or its hidden layers do not all use one of scikit-learn's activations.
    """
    if not isinstance(model, MLPClassifier | MLPRegressor):
        raise TypeError(f"to_sklearn takes deltaprop's MLPClassifier or MLPRegressor, not {_describe_type(model)}.")
    check_is_fitted(model)
    hidden = set(model.network_.architecture.formula_names[:-2]) or {"relu"}
    if len(hidden) > 1 or not hidden <= set(_SKLEARN_ACTIVATIONS):
        raise ValueError(
            f"scikit-learn needs one of {', '.join(_SKLEARN_ACTIVATIONS.values())} for all hidden layers, "
            f"but this model has {', '.join(sorted(name.partition('#')[0] for name in hidden))}."
        )
    result = neural_network.MLPClassifier() if isinstance(model, MLPClassifier) else neural_network.MLPRegressor()
    result.set_params(**{name: copy.deepcopy(getattr(model, name)) for name in result.get_params()})
    result.activation = _SKLEARN_ACTIVATIONS[hidden.pop()]
    result.learning_rate = model.learning_rate.replace("cosine", "constant")
    if isinstance(model, MLPClassifier):
        result.classes_, result._label_binarizer = model.classes_.copy(), _create_binarizer(model._labels)
    else:
        result.loss = _get_sklearn_loss(model)
    vars(result).update(_copy_attributes(model, *_NETWORK_ATTRIBUTES))
    # The private state that scikit-learn needs to resume training.
    result._best_coefs, result._best_intercepts = copy.deepcopy((result.coefs_, result.intercepts_))
    result._no_improvement_count = model.network_.train_state.early_stopping.stale_epochs
    return result


def _get_sklearn_loss(regressor: Any) -> str:
    return "poisson" if regressor.out_activation_ == "exp" else "squared_error"


def _copy_attributes(model: Any, *extra: str) -> dict[str, Any]:
    return {name: copy.deepcopy(getattr(model, name)) for name in (*FITTED_ATTRIBUTES, *extra) if hasattr(model, name)}


def _create_binarizer(labels: Labels) -> Any:
    if not labels.multilabel:
        binarizer = LabelBinarizer().fit(labels.classes)
        binarizer.classes_ = labels.classes.copy()  # Reassigned classes may be unsorted.
        return binarizer
    example = np.eye(2, len(labels.classes), dtype=int)
    return LabelBinarizer().fit(csr_matrix(example) if labels.sparse else example)


def _describe_type(model: object) -> str:
    return f"{type(model).__module__.partition('.')[0]}'s {type(model).__name__}"
