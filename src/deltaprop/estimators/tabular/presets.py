"""The hyperparameters of each preset, and how they scale with a table. docs/tables.md says how they were chosen."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

_REFERENCE_ROW_COUNT = 4000
_MAX_BATCH_SIZE = 1024
_MAX_CURVES = 600
_GROWN_WIDTH, _SHORTENING_DIVISOR = 128, 3


@dataclass(frozen=True)
class Hyperparameters:
    """Those of one network. No set suits every table, and networks with different sets make different errors.

    `learning_rate` is for weights of unit size, and the other rates multiply it. `max_stale_fraction` is the part of
    the schedule without improvement after which training stops.
    """

    activation: str = "silu"
    learning_rate: float = 0.07
    scale_rate: float = 6.0
    curve_rate: float = 0.6
    dropout: float = 0.1
    weight_decay: float = 0.02
    l1_penalty: float = 3e-5
    bias_deviation: float = 1.0
    curve_deviation: float = 0.3
    embedding_rate: float = 0.5
    max_stale_fraction: float = 0.25


_BASE = Hyperparameters()
_SHARP = Hyperparameters("relu", scale_rate=1.5, curve_rate=1.5, dropout=0.0, bias_deviation=0.3)
_SMOOTH = Hyperparameters(curve_rate=0.1, dropout=0.2, weight_decay=0.06, curve_deviation=0.1)
_SPARSE = Hyperparameters(learning_rate=0.14, dropout=0.2, weight_decay=0.06, l1_penalty=1e-4, max_stale_fraction=0.4)
_CONFIGS = _SPARSE, _BASE, _SMOOTH, _SHARP  # The slowest first, so that the threads finish together.
_FAST = Hyperparameters(learning_rate=0.1, scale_rate=4.0, dropout=0.0, l1_penalty=5e-5, max_stale_fraction=0.3)


@dataclass(frozen=True)
class Preset:
    """Members cycle through `configs_per_fold`, and each trains one network for each configuration in its entry.

    `steps` and `batch_size` are for `_REFERENCE_ROW_COUNT` rows. A network is validated `validation_count` times.
    Up to `max_pair_count` pairs of columns are scored as crosses. `step_growth` multiplies the steps on a table that
    the networks underfit. If it is `None`, the schedule does not adapt to the table.
    """

    member_count: int
    configs_per_fold: tuple[tuple[Hyperparameters, ...], ...]
    hidden: tuple[int, ...]
    steps: int
    batch_size: int = 128
    curves: int = 4
    validation_count: int = 24
    max_pair_count: int = 120
    step_growth: float | None = None

    pilot_config: ClassVar[Hyperparameters] = _BASE

    @property
    def network_work(self) -> float:
        """A number that is proportional to the time to train one network."""
        return self.steps * self.hidden[0] ** 2

    @property
    def ensemble_work(self) -> float:
        return self.member_count * len(self.configs_per_fold[0]) * self.network_work

    def grow_networks(self) -> Self:
        """Return the preset for a table on which this one underfits."""
        steps = round(self.steps * (self.step_growth or 1))
        return replace(self, hidden=(_GROWN_WIDTH,) * len(self.hidden), steps=steps)

    def shorten_schedule(self) -> Self:
        """Return the preset for a table on which longer training gains nothing."""
        return replace(self, steps=self.steps // _SHORTENING_DIVISOR, validation_count=self.validation_count // 2)

    def scale_to_table(self, row_count: int, rank_count: int) -> Self:
        """Scale the work as `row_count` to the power of 2/3, divided between more steps and larger batches."""
        growth = row_count / _REFERENCE_ROW_COUNT
        batch_size = min(16 * max(round(self.batch_size * growth**0.3 / 16), 1), _MAX_BATCH_SIZE)
        steps = max(round(self.steps * self.batch_size * growth ** (2 / 3) / batch_size), self.steps // 4)
        curves = max(min(self.curves, _MAX_CURVES // (rank_count or 1)), 1)
        return replace(self, steps=steps, batch_size=batch_size, curves=curves)


SHORT_PILOT = Preset(1, ((_FAST,),), (64, 64), steps=200, validation_count=1)
LONG_PILOT = replace(SHORT_PILOT, steps=600)

PRESETS = {
    "fast": Preset(4, ((_FAST,),), (64, 64), steps=480, curves=3, validation_count=12, max_pair_count=78),
    "default": Preset(8, tuple((config,) for config in _CONFIGS), (96, 96, 96), steps=1000, step_growth=2.5),
    "best": Preset(8, (_CONFIGS,), (128, 128, 128), steps=1300, validation_count=32, step_growth=2),
}
