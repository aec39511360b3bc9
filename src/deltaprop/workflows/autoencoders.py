"""Train a sparse autoencoder or a transcoder on activation files or text, with a log and checkpoints."""

import math
import sys
import zlib
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from deltaprop.estimators.autoencoder import SparseAutoencoder, Transcoder
from deltaprop.files.activations import Activations
from deltaprop.formulas.sparsity import SPARSITIES
from deltaprop.language import ModelActivations
from deltaprop.serialization.archive import read_archive
from deltaprop.training.trainer import DivergenceError
from deltaprop.workflows.activations import METADATA_OPTIONS, open_activations, select_options
from deltaprop.workflows.checkpoints import check_fingerprint, read_checkpoint, write_checkpoint
from deltaprop.workflows.options import UsageError, draw_seed, format_option, get_choice

_STEPS_PER_CHECKPOINT = 1000
_FINGERPRINT_ROWS, _EVALUATION_ROWS, _SPLICED_TOKENS = 64, 16_384, 1024
_FIXED_OPTIONS = ("latents", "sparsity", "widths", "skip_connection", "scale_inputs", "batch_size", "buffer_mb", "seed")
_PARAMETER_BY_OPTION = {"latents": "n_latents", "epochs": "max_iter", "seed": "random_state"} | {
    name: name
    for name in "skip_connection scale_inputs batch_size max_rows learning_rate weight_decay log_every".split()  # noqa: SIM905
}


class AutoencoderRun:
    """With `resume`, an omitted option has its value from the checkpoint."""

    def __init__(
        self, paths: list[Path], checkpoint: Path, options: dict[str, Any], device_options: dict[str, Any], resume: bool
    ) -> None:
        self._checkpoint, self.has_checkpoint, state = checkpoint, resume, None
        if resume:
            is_transcoder = checkpoint.exists() and read_archive(checkpoint)[0] == Transcoder._model_type
            model_type = (Transcoder if is_transcoder else SparseAutoencoder)._model_type
            state, options = read_checkpoint(checkpoint, model_type, options, _FIXED_OPTIONS)
        self._options = options = {"seed": draw_seed()} | options
        parameters = _create_parameters(options) | device_options
        has_targets = bool(select_options(options, "targets", "target_key", "target_hook"))
        if "skip_connection" in options and not has_targets:
            raise UsageError("--skip-connection needs a transcoder's --target-hook, --targets or --target-key.")
        model_class: Any = Transcoder if has_targets else SparseAutoencoder
        self.model = model_class(**parameters)
        self.model._validate_parameters()  # Before a language model is loaded.
        self._data = open_activations(paths, options, self.model.device)
        if has_targets and not self._data.target_width:
            raise UsageError(f"--target-hook is only metadata for {paths[0]}. Add --targets or --target-key.")
        self._fingerprint = _compute_fingerprint(self._data)
        if state:
            check_fingerprint(checkpoint, state, self._fingerprint)
            metadata = (parameters["metadata"] or {}) | dict(self._data.metadata)  # With the resolved hooks.
            self.model = model_class.from_state(*state).set_params(**parameters | {"metadata": metadata or None})
        self._saved_step, self._interval = self.steps, options.get("checkpoint_every", _STEPS_PER_CHECKPOINT)
        self.model.log_every = min(self.model.log_every, self._interval)  # Callbacks run once for each log entry.

    @property
    def steps(self) -> int:
        return self.model._cursor.steps if hasattr(self.model, "history_") else 0

    def check_not_shard(self, output: Path, directory: Path) -> None:
        patterns = ["*.npy", str(self._options.get("pattern", "*.safetensors"))]  # Any .npy file may be a mask.
        if directory.is_dir() and output.parent.samefile(directory) and any(map(output.match, patterns)):
            raise ValueError(f"{output} would be read as a shard. Choose an --out in another directory.")

    def describe_setup(self) -> str:
        model, data = self.model, self._data
        start = f"Resuming at step {self.steps:,}:" if self.steps else "Training"
        latent_count = model._create_architecture(data.width, target_width=data.target_width).sizes[1]
        rows = f"{data.n_rows:,} rows of width {data.width:,}"
        rows += f", with targets of width {data.target_width:,}" * bool(data.target_width)
        setup = f"{start} {latent_count:,} latents with {model.sparsity} on {rows}. Seed {model.random_state}."
        if isinstance(data, ModelActivations) and not data.is_stored:
            return f"{setup}\nEach pass runs the language model. --cache-directory stores the activations instead."
        return setup

    def fit_model(self, log: Callable[[str], None]) -> None:
        """Run the remaining steps. `log` gets a line for each history entry, unless a progress bar is shown."""

        def log_and_save(model: SparseAutoencoder) -> None:
            if self.steps // self._interval > self._saved_step // self._interval:
                self.save_checkpoint()
            if not sys.stderr.isatty():
                history = model.history_
                scores = _format_scores(history.explained_variance[-1], history.l0[-1], history.dead_fraction[-1])
                log(f"Step {history.steps[-1]:,}, {history.rows[-1]:,} rows: {scores}.")

        if self.steps and self._is_complete():
            return
        try:
            self.model.set_params(warm_start=True, callbacks=[log_and_save]).fit(self._data)
        except DivergenceError as error:
            raise ValueError(f"{error} Nothing is saved. Try a lower --learning-rate.") from None
        except (ValueError, OSError) as error:
            if not self.has_checkpoint:
                raise
            raise ValueError(f"{error} --resume continues from step {self._saved_step:,}.") from None
        self.model.set_params(warm_start=False, callbacks=None)

    def describe_results(self) -> str:
        data = self._data
        if (
            isinstance(data, ModelActivations) and not data.is_stored
        ):  # `sample` would run the model on 4 times as many.
            data = data.sample_sequences(math.ceil(_EVALUATION_ROWS / data.tokens.shape[1]))
        inputs, targets = data.split_rows(data.sample(_EVALUATION_ROWS))
        result = self.model.evaluate(Activations(inputs, targets=targets if data.target_width else None))
        scores = _format_scores(result.explained_variance, result.l0, result.dead_fraction)
        lines = [f"On {result.n_rows:,} of the training rows: {scores}.", *result.table().notes]
        if isinstance(data, ModelActivations):
            splice = self.model.evaluate(data.sample_sequences(math.ceil(_SPLICED_TOKENS / data.tokens.shape[1])))
            lines.append(
                f"Spliced into the model on {splice.n_rows:,} rows: loss recovered {splice.ce_loss_recovered:.1%}, "
                f"KL divergence {splice.kl_divergence:.3g}."
            )
        return "\n".join(lines)

    def save_checkpoint(self) -> None:
        write_checkpoint(self._checkpoint, self.model._model_type, self.model.state(), self._options, self._fingerprint)
        self._saved_step, self.has_checkpoint = self.steps, True

    def _is_complete(self) -> bool:
        """A run can be interrupted after its last step, and another `fit` would then start a second run."""
        cursor = self.model._cursor
        has_finished_passes = bool(cursor.batches) and cursor.passes_before_fit is None
        return has_finished_passes or cursor.rows >= (self.model.max_rows or math.inf)


def _format_scores(explained_variance: float, l0: float, dead_fraction: float) -> str:
    return f"explained variance {explained_variance:.1%}, L0 {l0:.1f}, dead {dead_fraction:.1%}"


def _compute_fingerprint(data: Activations) -> list[int]:
    """A language model's outputs are rounded differently on another device, so its inputs identify the data."""
    if isinstance(data, ModelActivations):
        checksum = zlib.crc32(data.tokens.data, zlib.crc32(repr(data.metadata).encode()))
    else:
        checksum = zlib.crc32(data.sample(_FINGERPRINT_ROWS).tobytes())
    return [data.n_rows or 0, data.width, checksum]


def _create_parameters(options: dict[str, Any]) -> dict[str, Any]:
    name = options.get("sparsity", type(SparseAutoencoder().sparsity).__name__.lower())
    sparsity_class: Any = get_choice("--sparsity", name, {key.lower(): cls for key, cls in SPARSITIES.items()})
    arguments = select_options(options, "k", "weight", "target", "target_l0", "widths")
    if unknown_names := arguments.keys() - {field.name for field in fields(sparsity_class)}:
        raise UsageError(f"{format_option(min(unknown_names))} does not apply to --sparsity {name}.")
    parameters = {
        _PARAMETER_BY_OPTION[key]: value for key, value in select_options(options, *_PARAMETER_BY_OPTION).items()
    }
    metadata = options.get("metadata", {}) | select_options(options, *METADATA_OPTIONS)
    return parameters | {"sparsity": sparsity_class(**arguments), "metadata": metadata or None, "warm_start": False}
