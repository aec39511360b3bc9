"""Migrations of the training state, which networks, MLPs and autoencoders have."""

from typing import Any


def migrate_version_1(config: dict[str, Any]) -> None:
    """Convert `config` to version 2 in place."""
    stopping = config.pop("stopping")
    config["early_stopping"] = {
        "uses_validation": stopping["validates"],
        "stale_epochs": stopping["stale_epochs"],
        "learning_rate_divisor": stopping["slowdown"],
    }
    config |= {"dropout_counter": config.pop("noise_key"), "cursor": {}}
    for section in config["optimizer"], config["schedule"]:
        section["type"] = section.pop("kind")
