"""Report the progress of a fit, as a bar on standard error or to a function."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from deltaprop.training.distributed import get_process_group
from deltaprop.training.history import History
from deltaprop.training.state import TrainableModel
from deltaprop.training.trainer import TrainerCallback

_BAR_FORMAT = "{desc} [{bar:16}] {elapsed_s:.1f} s{postfix}"
_METRIC_FORMATS = {
    "cost": "cost {:.4g}",
    "validation_cost": "validation {:.4g}",
    "validation_accuracy": "accuracy {:.2%}",
    "explained_variance": "explained {:.1%}",
    "l0": "L0 {:.1f}",
    "dead_fraction": "dead {:.1%}",
}


def is_progress_shown(progress: bool | None) -> bool:
    """Resolve the `progress` option. By default a bar is shown in a terminal, and always on rank 0 only."""
    is_enabled = bool(sys.stderr and sys.stderr.isatty()) if progress is None else progress
    return is_enabled and not get_process_group().rank


@dataclass
class ProgressListener(TrainerCallback):
    function: Callable[[float], object]

    def on_progress(self, fraction: float) -> None:
        self.function(fraction)


class ProgressBar(TrainerCallback):
    """Shows the fraction done, `describe_position(fraction)` before it, and the last entry of `history` after it."""

    def __init__(self, describe_position: Callable[[float], str], history: History | None = None) -> None:
        self._describe_position, self._history = describe_position, history
        self._bar: Any = None

    @classmethod
    def for_epochs(cls, epoch_count: int, history: History | None = None) -> Self:
        return cls(lambda fraction: f"epoch {math.ceil(fraction * epoch_count - 1e-9)}/{epoch_count}", history)

    def on_progress(self, fraction: float) -> None:
        if self._bar is None:
            from tqdm import tqdm  # Its import takes longer than a small fit.

            self._bar = tqdm(total=1, bar_format=_BAR_FORMAT, ascii=" #", delay=0.1, miniters=0, dynamic_ncols=True)
        self._update_text(fraction)
        self._bar.update(min(fraction, 1) - self._bar.n)

    def on_train_end(self, model: TrainableModel) -> None:
        self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._update_text(self._bar.n)
            self._bar.delay = 0  # A fit that ends within the delay still shows its last line.
            self._bar.close()

    def _update_text(self, fraction: float) -> None:
        self._bar.set_description_str(self._describe_position(fraction), refresh=False)
        series = self._history.series if self._history else {}
        metrics = [text.format(series[name][-1]) for name, text in _METRIC_FORMATS.items() if series.get(name)]
        self._bar.set_postfix_str(", ".join(metrics), refresh=False)
