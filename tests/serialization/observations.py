"""Record what the public interface shows of a stored object. `saved/*/expected.json.gz` holds a release's records."""

import dataclasses
import warnings

import numpy as np
import pandas as pd

import deltaprop as dp

INPUTS = np.sin(np.arange(48.0) ** 2).reshape(8, 6)
CLASS_INDICES = np.arange(8) % 3
TABLE = pd.DataFrame(
    {
        "area": [20.5, np.nan, 140.0, -500.0, 75.0, 99.0],
        "shop": [3, 17, 59, 1000, 4, 4],
        "town": ["Ayr", "ayr", "Bath", None, "NA", "Zug"],
        "code": ["007", "7", "012", "12.0", "015", "x"],
        "sold": pd.to_datetime(["2021-01-01", "2021-06-05", None, "2030-01-01", "2021-03-03", "2022-02-02"]),
        "seen": pd.date_range("2021-01-01 22:00", periods=6, freq="19h", tz="Asia/Kolkata"),
        "new": [True, False, True, False, True, True],
    }
)
HISTORY_ATTRIBUTES = (
    "cost validation_cost validation_accuracy delta_norm gradient_norm saturated dead stop_reason converged evaluations"
)
MLP_ATTRIBUTES = (
    "coefs_ intercepts_ loss_curve_ validation_scores_ n_iter_ t_ loss_ best_loss_ classes_ feature_names_in_"
)
TABULAR_ATTRIBUTES = (
    "columns_ categories_ classes_ oof_score_ baseline_score_ importances_ leaks_ oof_rows_ oof_predictions_ "
    "oof_targets_ oof_weights_ feature_names_in_ summary_.scores summary_.baseline_scores"
)
AUTOENCODER_ATTRIBUTES = (
    "encoder_ encoder_bias_ components_ decoder_bias_ sparsity metadata n_iter_ history_.steps history_.rows "
    "history_.cost history_.explained_variance history_.l0 history_.dead_fraction"
)


def to_json_value(value):
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if dataclasses.is_dataclass(value):
        return {"class": type(value).__name__, **to_json_value(vars(value))}
    return value.get_state()[2] if isinstance(value, np.random.RandomState) else value


def read_attributes(model, names):
    """Return the attributes that `model` has among `names`, which may be dotted."""
    attributes = {}
    for name in names.split():
        value = model
        for part in name.split("."):
            value = getattr(value, part, None)
        if value is not None:
            attributes[name] = value
    return attributes


def observe_network(network):
    observations = read_attributes(network, "sizes classes input_shift input_scale")
    observations |= {"history": read_attributes(network.history, HISTORY_ATTRIBUTES)}
    observations = to_json_value(observations | {"predictions": network.predict(INPUTS)})
    targets = CLASS_INDICES if network.sizes[-1] == 3 else INPUTS[:, : network.sizes[-1]] ** 2
    network.fit(INPUTS, targets, optimizer=dp.Adam(0.01), batch_size=3, epochs=1, dropout=0.2, schedule=dp.Cosine(9))
    return observations | {"resumed_weights": list(network.weights)}


def observe_mlp(model):
    names = getattr(model, "feature_names_in_", None)
    inputs = INPUTS if names is None else pd.DataFrame(INPUTS, columns=names)
    observations = read_attributes(model, MLP_ATTRIBUTES) | {"predictions": model.predict(inputs)}
    if hasattr(model, "predict_proba"):
        observations["probabilities"] = model.predict_proba(inputs)
    return observations


def observe_tabular_model(model):
    observations = read_attributes(model, TABULAR_ATTRIBUTES)
    table = TABLE if "feature_names_in_" in observations else INPUTS
    with warnings.catch_warnings(action="ignore"):
        if hasattr(model, "predict_proba"):
            return observations | {"predictions": model.predict(table), "probabilities": model.predict_proba(table)}
        return observations | {"predictions": model.predict(table), "intervals": model.predict_interval(table, 0.8)}


def observe_autoencoder(model):
    latents = model.transform(INPUTS)
    observations = read_attributes(model, AUTOENCODER_ATTRIBUTES) | {"outputs": model.inverse_transform(latents)}
    observations = to_json_value(observations)
    return observations | {"resumed_components": model.partial_fit(np.tile(INPUTS, (8, 1))).components_}


def observe_model(model):
    """Return the parameters, fitted attributes and predictions of `model` as JSON values. This may train it."""
    if isinstance(model, dp.Network):
        return to_json_value(observe_network(model))
    observations = {"parameters": to_json_value(model.get_params())}
    if hasattr(model, "n_features_in_"):
        if isinstance(model, dp.SparseAutoencoder):
            observations |= observe_autoencoder(model)
        else:
            observations |= observe_mlp(model) if hasattr(model, "coefs_") else observe_tabular_model(model)
    return to_json_value(observations)
