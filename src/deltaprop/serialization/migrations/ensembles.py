"""Migrations of a tabular model's ensemble."""

from typing import Any

from numpy.typing import NDArray


def migrate_version_1(config: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> None:
    """Convert `config` and `arrays` to version 2 in place. Each new entry gets the value that changes no prediction."""
    task = config["task"]
    config |= {"blend_weights": config.pop("shares"), "keys": [], "bag_width": 0}
    config["task_type"] = "classification" if "labels" in task else "regression"
    if "labels" in task:
        class_count = len(task["labels"]["array"][1])
        task |= {"inverse_temperature": task.pop("sharpness"), "biases": _encode_constant(0.0, class_count)}
        return
    target_count = len(task["centre"]["array"][1])
    config["task"] = {
        "mean": task["centre"],
        "scale": task["unit"],
        "lower_bound": _encode_constant({"float": "-inf"}, target_count),
        "upper_bound": _encode_constant({"float": "inf"}, target_count),
        "is_vector": task["flat"],
        "residual_scale": _encode_constant(1.0, target_count),
        "effective_row_count": len(arrays["out_of_fold.rows"]),
    }


def _encode_constant(value: object, length: int) -> dict[str, Any]:
    return {"array": ["<f8", [value] * length]}
