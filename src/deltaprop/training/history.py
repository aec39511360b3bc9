"""The metrics that training records."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from deltaprop.display import DisplayTable, Printable, select_display_indices


@dataclass(repr=False)
class History(Printable):
    """A list for each metric, with one entry for each epoch, or for each `log_every` steps of an autoencoder.

    A list is empty if no entry recorded it, and NaN marks an entry that did not. Under L-BFGS an epoch or a step is
    one iteration.

    Attributes:
        cost: The running mean of the training cost over the entry's batches, without weight decay.
        validation_cost: The mean cost on the validation data, at the end of the epoch.
        validation_accuracy: The accuracy on the validation data, if the targets are classes.
        validation_score: The result of `scorer` on the validation data.
        objective: The loss of a scikit-learn estimator.
        delta_norm: With `record_layers=True`, each layer's norm of δ, as in `layer_statistics`.
        gradient_norm: With `record_layers=True`, each layer's gradient norm.
        saturated: With `record_layers=True`, each layer's fraction of saturated activations.
        dead: With `record_layers=True`, each layer's fraction of dead units.
        steps: An autoencoder's total number of steps.
        rows: The total number of rows in those steps.
        explained_variance: An autoencoder's explained variance, on a fixed sample of the training rows.
        l0: The mean number of active latents on that sample.
        dead_fraction: The fraction of latents that have been inactive for `dead_after` rows.
        stop_reason: Why the last fit stopped, unless it ran all its epochs of gradient descent.
        converged: Whether the last fit converged.
        evaluations: The number of cost evaluations in the last L-BFGS fit.
    """

    cost: list[float] = field(default_factory=list)
    validation_cost: list[float] = field(default_factory=list)
    validation_accuracy: list[float] = field(default_factory=list)
    validation_score: list[float] = field(default_factory=list)
    objective: list[float] = field(default_factory=list)
    delta_norm: list[list[float]] = field(default_factory=list)
    gradient_norm: list[list[float]] = field(default_factory=list)
    saturated: list[list[float]] = field(default_factory=list)
    dead: list[list[float]] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    explained_variance: list[float] = field(default_factory=list)
    l0: list[float] = field(default_factory=list)
    dead_fraction: list[float] = field(default_factory=list)
    stop_reason: str = ""
    converged: bool = False
    evaluations: int = 0

    @property
    def series(self) -> dict[str, list[Any]]:
        """The lists, by name."""
        return {name: values for name, values in vars(self).items() if isinstance(values, list)}

    def __len__(self) -> int:
        return len(self.cost)

    def extend(self, later: "History") -> None:
        """Append the entries of another history, and copy its `stop_reason` and `converged`.

        Args:
            later: The history of a later fit.
        """
        old_count, new_count = len(self.cost), len(later.cost)
        for values, new_values in zip(vars(self).values(), vars(later).values(), strict=True):
            if (values or new_values) and type(values) is list:
                values.extend(_create_nan_entries(new_values[0], old_count) if old_count and not values else [])
                values.extend(new_values or (_create_nan_entries(values[0], new_count) if new_count else []))
        self.stop_reason, self.converged = later.stop_reason, later.converged

    def table(self) -> DisplayTable:
        """Tabulate the history.

        Returns:
            Evenly spaced entries of the scalar metrics.
        """
        columns: dict[str, Any] = {"steps": self.steps, "rows": self.rows} if self.steps else {}
        columns = columns or {"epoch": range(1, len(self) + 1)}
        columns |= {name: values for name, values in self.series.items() if values and not isinstance(values[0], list)}
        rows = [[values[index] for values in columns.values()] for index in select_display_indices(len(self))]
        title = f"History of {len(self)} {'entries' if self.steps else 'epochs'}"
        return DisplayTable(title, tuple(columns), rows, [self.stop_reason] * bool(self.stop_reason))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(History()), **state)  # A version-1 pickle lacks some of the lists.


def _create_nan_entries(example: Any, count: int) -> list[Any]:
    return np.full((count, *np.shape(example)), np.nan).tolist()  # type: ignore[no-any-return]
