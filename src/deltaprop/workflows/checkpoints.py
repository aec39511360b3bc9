"""A checkpoint is a model file whose config also has the run's options and a fingerprint of its data."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from deltaprop.serialization.archive import read_archive
from deltaprop.training.distributed import write_on_rank_zero
from deltaprop.workflows.options import format_option

type ModelState = tuple[dict[str, Any], dict[str, Any]]


def write_checkpoint(
    path: Path, model_type: str, state: ModelState, options: dict[str, Any], fingerprint: list[int]
) -> None:
    write_on_rank_zero(path, model_type, state[0] | {"checkpoint": {"recipe": options, "data": fingerprint}}, state[1])


def read_checkpoint(
    path: Path, model_type: str, options: dict[str, Any], fixed_names: Iterable[str]
) -> tuple[ModelState, dict[str, Any]]:
    """Return the model's state, and the stored options overridden by `options`. Those in `fixed_names` must match."""
    if not path.exists():
        raise ValueError(f"There is no checkpoint at {path}. Omit --resume to start a new run.")
    stored_type, config, arrays = read_archive(path)
    if stored_type != model_type or "checkpoint" not in config:
        raise ValueError(f"{path} is a model, but not a checkpoint of this command.")
    stored_options = config["checkpoint"]["recipe"]
    for name in fixed_names:
        if name in options and options[name] != stored_options.get(name):
            raise ValueError(
                f"{path} was started with another {format_option(name)}. "
                "Omit the option, or replace --resume with --overwrite."
            )
    return (config, arrays), stored_options | options


def check_fingerprint(path: Path, state: ModelState, fingerprint: list[int]) -> None:
    if state[0]["checkpoint"]["data"] != fingerprint:
        raise ValueError(f"{path} was trained on other data. To discard it, replace --resume with --overwrite.")
