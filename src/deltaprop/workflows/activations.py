"""Open a command's DATA as activations: from their files, or from text through a language model."""

import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

from deltaprop.backends import DEVICES, get_device
from deltaprop.backends.ops import Array
from deltaprop.files.activations import Activations
from deltaprop.language import ModelActivations
from deltaprop.language.documents import JSON_LINES_SUFFIXES
from deltaprop.validation import validate_choice
from deltaprop.workflows.options import UsageError, format_option

_TEXT_SUFFIXES = ".txt", ".md", *JSON_LINES_SUFFIXES
_FILE_OPTIONS = "pattern", "key", "mask", "skip", "targets", "target_key"
_TEXT_OPTIONS = "text_column", "max_tokens", "cache_directory"
METADATA_OPTIONS = "model", "hook", "target_hook", "context_size"


def is_text_corpus(paths: list[Path]) -> bool:
    is_text = [path.suffix.lower() in _TEXT_SUFFIXES for path in paths]
    if any(is_text) and not all(is_text):
        raise UsageError(
            f"{paths[is_text.index(True)]} is text, but {paths[is_text.index(False)]} is not "
            f"a {', '.join(_TEXT_SUFFIXES)} file."
        )
    return all(is_text)


def open_activations(paths: list[Path], options: dict[str, Any], device: str) -> Activations:
    """`options` may include those of training. A language model runs on the GPU if the back end `device` does."""
    buffer_options = {"buffer_bytes": options["buffer_mb"] << 20} if "buffer_mb" in options else {}
    if not is_text_corpus(paths):
        _reject_options(options, _TEXT_OPTIONS, f"{paths[0]} is not a text file")
        file_options = select_options(options, *_FILE_OPTIONS)
        if targets := file_options.get("targets"):
            file_options["targets"] = targets if len(targets) > 1 else targets[0]
        return Activations(paths if len(paths) > 1 else paths[0], **file_options, **buffer_options)
    _reject_options(options, _FILE_OPTIONS, f"{paths[0]} is a text file")
    for name in "model", "hook":
        if name not in options:
            raise UsageError(f"Missing option '{format_option(name)}': {paths[0]} is text, not activations.")
    for path in paths:
        path.stat()  # Report a missing file before the model is downloaded.
    text_options = select_options(options, *METADATA_OPTIONS, *_TEXT_OPTIONS)
    try:
        _configure_progress_bars()
    except ModuleNotFoundError:
        raise ValueError(f"{paths[0]} is text, which needs: pip install 'deltaprop[transformers]'") from None
    return ModelActivations(texts=paths, device=_get_torch_device(device), **text_options, **buffer_options)


def open_evaluation_data(
    model: Any, paths: list[Path], options: dict[str, Any], default_max_tokens: int | None = None
) -> Activations:
    """For text, the language model and the hooks default to the metadata of the dictionary `model`."""
    if is_text_corpus(paths):
        options = select_options(model.metadata or {}, *METADATA_OPTIONS) | {"max_tokens": default_max_tokens} | options
    else:
        _reject_options(options, METADATA_OPTIONS, f"{paths[0]} is not a text file")
    data = _open_model_inputs(model, paths, options)
    if model._has_targets and not data.target_width:
        raise UsageError("A transcoder needs targets: pass --targets, --target-key or, for text, --target-hook.")
    if not model._has_targets:
        _reject_options(options, ("targets", "target_key", "target_hook"), "the model is not a transcoder")
    return data


def predict_targets(transcoder: Any, path: Path, options: dict[str, Any]) -> Array:
    """Return one row of outputs for each selected row of the activation files at `path`."""
    if is_text_corpus([path]):
        raise UsageError(f"{path} is text, but predict reads activations. `deltaprop evaluate` accepts text.")
    return np.asarray(transcoder.predict(_open_model_inputs(transcoder, [path], options)))


def _open_model_inputs(model: Any, paths: list[Path], options: dict[str, Any]) -> Activations:
    data = open_activations(paths, options, model.device)
    if data.width != model.n_features_in_:
        raise ValueError(f"{paths[0]} has rows of width {data.width}, but the model takes {model.n_features_in_}.")
    return data


def select_options(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def _reject_options(options: dict[str, Any], names: tuple[str, ...], reason: str) -> None:
    for name in select_options(options, *names):
        raise UsageError(f"{format_option(name)} does not apply: {reason}.")


def _get_torch_device(device: str) -> str:
    get_device(validate_choice("device", device, DEVICES))  # Its errors are clearer than PyTorch's.
    match = re.match(r"cuda(:\d+)?", device)
    return match[0] if match else "cpu"


def _configure_progress_bars() -> None:
    """Like ours, the bars of `transformers` are shown only in a terminal."""
    import torch  # noqa: F401 - `transformers` can be installed without it.
    from transformers.utils import logging

    if not sys.stderr.isatty():
        logging.disable_progress_bar()
