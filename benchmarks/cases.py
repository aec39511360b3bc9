"""The training cases: five fixed ones, and random ones."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np

ACTIVATIONS = ("relu", "tanh", "sigmoid", "identity")


@dataclass(frozen=True)
class Case:
    """A network and its data. The defaults are float32, a softmax output and Adam."""

    name: str
    sizes: tuple[int, ...]
    batch_size: int
    row_count: int
    data: Literal["mnist", "dense", "sparse", "text"]  # Only "text" is stored as a SciPy sparse array.
    activation: str = "relu"

    @property
    def weight_counts(self) -> list[int]:
        """The number of weights in each layer."""
        return [fan_in * fan_out for fan_in, fan_out in pairwise(self.sizes)]

    @property
    def flop_count(self) -> int:
        """FLOPs in an epoch's matmuls, zeros included: forward, BP4, and BP2 for all but the first layer."""
        return 2 * self.row_count * (3 * sum(self.weight_counts) - self.weight_counts[0])

    @property
    def batch_count(self) -> int:
        return -(-self.row_count // self.batch_size)

    @property
    def shape_label(self) -> str:
        return f"{'-'.join(map(str, self.sizes))} {self.activation}, {self.data} data, n={self.row_count:,}"

    def __str__(self) -> str:
        return f"{self.shape_label}, batch {self.batch_size}"


BOOK = Case("book", (784, 30, 10), 10, 50_000, "mnist")
DEFAULT = Case("default", (784, 100, 10), 200, 60_000, "mnist")
SMALL = Case("small", (20, 64, 64, 4), 32, 50_000, "dense")
TABLE = Case("table", (54, 128, 128, 7), 256, 100_000, "dense")
WIDE = Case("wide", (784, 1024, 1024, 10), 256, 20_480, "mnist")
FIXED_CASES = BOOK, DEFAULT, SMALL, TABLE, WIDE


def sample_cases(case_count: int, seed: int) -> list[Case]:
    """Sample sizes log-uniformly. Case i is named str(i), and does not depend on `case_count`."""
    rng = np.random.default_rng(seed)

    def sample_log_uniform(low: int, high: int) -> int:
        return round(np.exp(rng.uniform(np.log(low), np.log(high))))

    cases = []
    for index in range(case_count):
        hidden = [sample_log_uniform(16, 512) for _ in range(rng.integers(1, 4, endpoint=True))]
        sizes, batch_size = (
            (sample_log_uniform(8, 1024), *hidden, sample_log_uniform(2, 20)),
            sample_log_uniform(8, 1024),
        )
        data, activation = "sparse" if index % 2 else "dense", str(rng.choice(ACTIVATIONS))
        one_step = Case(str(index), sizes, batch_size, batch_size, data, activation)
        cases.append(replace(one_step, row_count=batch_size * _choose_step_count(one_step)))
    return cases


def _choose_step_count(one_step: Case) -> int:
    """Amortize the call overhead, within 2,000 steps, 20 GFLOP and 128 MB of inputs where possible."""
    return max(16, min(2000, 20 * 10**9 // one_step.flop_count, 32 * 10**6 // (one_step.row_count * one_step.sizes[0])))
