"""Convert a fitted ensemble to and from JSON and named arrays. docs/model-file.md has the format."""

from collections.abc import Mapping
from dataclasses import fields
from numbers import Integral
from typing import Any

from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.encoding import Encoding
from deltaprop.estimators.tabular.ensemble import Ensemble, Member, TrainedNetwork
from deltaprop.estimators.tabular.findings import OutOfFold, Summary
from deltaprop.estimators.tabular.fitting import FitResult
from deltaprop.estimators.tabular.loss_tasks import TASK_CLASSES
from deltaprop.serialization.values import decode_value, encode_value
from deltaprop.training.saving import load_parameters, validate_stored_shape

_NOT_ENCODED = ("device", "n_jobs", "metadata")


def serialize_fit(fitted: FitResult) -> tuple[dict[str, Any], dict[str, Array]]:
    ensemble, encoding = fitted.ensemble, fitted.ensemble.encoding
    config = encoding.to_json() | {
        "hidden": list(ensemble.hidden),
        "activations": [[network.activation for network in member.networks] for member in ensemble.members],
        "blend_weights": ensemble.blend_weights,
        "task_type": ensemble.task.type_name,
        "task": _encode_fields(ensemble.task),
        "summary": _encode_fields(fitted.summary),
    }
    arrays = serialize_out_of_fold(fitted.out_of_fold)
    if ensemble.background is not None:
        arrays["background"] = ensemble.background
    for m, member in enumerate(ensemble.members):
        for n, (activation, weights) in enumerate(member.networks):
            parameters = ensemble.get_engine(activation).net.parameters
            arrays |= {f"members.{m}.{n}.{p.name}": p.copy_values(weights) for p in parameters}
        arrays |= {
            f"members.{m}.target_encodings.{index}": table for index, table in enumerate(member.target_encodings)
        }
    return config, arrays


def serialize_out_of_fold(out_of_fold: OutOfFold) -> dict[str, Array]:
    return {f"out_of_fold.{name}": values for name, values in _get_fields(out_of_fold).items()}


def deserialize_fit(config: Mapping[str, Any], arrays: Mapping[str, Array]) -> FitResult:
    encoding = Encoding.from_json(config)
    validate_stored_shape(arrays, "members.0.0.scales", (encoding.width, 1))
    task = TASK_CLASSES[config["task_type"]](**_decode_fields(config["task"]))
    summary = Summary(**_decode_fields(config["summary"]))
    ensemble = Ensemble(encoding, tuple(config["hidden"]), task, [], config["blend_weights"], arrays.get("background"))

    def load_network(prefix: str, activation: str) -> TrainedNetwork:
        return TrainedNetwork(activation, load_parameters(ensemble.get_engine(activation).net, arrays, prefix + ".{}"))

    for m, activations in enumerate(config["activations"]):
        networks = [load_network(f"members.{m}.{n}", activation) for n, activation in enumerate(activations)]
        means = [arrays[f"members.{m}.target_encodings.{index}"] for index in range(len(encoding.table_widths))]
        ensemble.members.append(Member(networks, means))
    return FitResult(
        ensemble, summary, OutOfFold(*(arrays[f"out_of_fold.{field.name}"] for field in fields(OutOfFold)))
    )


def serialize_parameters(parameters: dict[str, Any]) -> dict[str, Any]:
    """`metadata` is stored separately, as unencoded JSON."""
    saved = {name: value for name, value in parameters.items() if name not in _NOT_ENCODED}
    if not isinstance(saved["cv"], Integral | None):  # `fit` rejects this text, so it cannot silently use other folds.
        saved["cv"] = "a splitter, which was not saved: set it again"
    return {
        "parameters": {name: encode_value(value) for name, value in saved.items()},
        "metadata": parameters["metadata"],
    }


def deserialize_parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    return _decode_fields(config["parameters"]) | {"metadata": config["metadata"]}


def _get_fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def _encode_fields(record: Any) -> dict[str, Any]:
    return {name: encode_value(value) for name, value in _get_fields(record).items()}


def _decode_fields(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {name: decode_value(value, ()) for name, value in saved.items()}
