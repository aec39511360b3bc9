"""The inputs, labels and initial weights of a case, which are identical for every library."""

from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
from scipy import sparse

from benchmarks.cases import Case

MNIST_DENSITY = 0.19  # The fraction of nonzero pixels.
TEXT_DENSITY = 0.002


@dataclass(frozen=True)
class Dataset:
    """A case with its arrays. Biases start at zero."""

    case: Case
    x: np.ndarray  # (rows, inputs), float32
    y: np.ndarray  # (rows,), class indices
    weights: list[np.ndarray]  # (fan_out, fan_in) for each layer

    def take_rows(self, row_count: int) -> Self:
        """Return the dataset truncated to `row_count` rows."""
        return replace(self, case=replace(self.case, row_count=row_count), x=self.x[:row_count], y=self.y[:row_count])


def make_dataset(case: Case, mnist: Path | None = None) -> Dataset:
    """Build a case's arrays. If `mnist` is None, random rows with MNIST's shape and density replace it."""
    rng = np.random.default_rng(0)
    weights = [
        rng.standard_normal((fan_out, fan_in), np.float32) / fan_in**0.5 for fan_in, fan_out in pairwise(case.sizes)
    ]
    if case.data == "mnist" and mnist:
        import deltaprop as dp  # Deferred, so that a baseline worker can set its import path first.

        images, y = (dp.read_array(path)[: case.row_count] for path in find_mnist_files(mnist))
        x = images.reshape(case.row_count, -1) / np.float32(255)
    else:
        x = _sample_inputs(rng, case)
        y = _compute_teacher_labels(rng, x, class_count=case.sizes[-1])
    return Dataset(case, x, y.astype(np.int64), weights)


def find_mnist_files(directory: Path) -> list[Path]:
    """Find the training images and labels, gzipped or not."""
    matches = [sorted(filter(Path.is_file, directory.glob(f"train-{part}*"))) for part in ("images", "labels")]
    if not all(matches):
        raise SystemExit(f"{directory} lacks MNIST's train-images-idx3-ubyte or train-labels-idx1-ubyte (.gz or not).")
    return [paths[0] for paths in matches]


def _sample_inputs(rng: np.random.Generator, case: Case) -> np.ndarray:
    shape = case.row_count, case.sizes[0]
    if case.data == "dense":
        return rng.standard_normal(shape, np.float32)
    if case.data == "text":
        return sparse.random_array(shape, density=TEXT_DENSITY, format="csr", dtype=np.float32, random_state=rng)
    return rng.random(shape, np.float32) * (rng.random(shape, np.float32) < MNIST_DENSITY)


def _compute_teacher_labels(
    rng: np.random.Generator, x: np.ndarray, class_count: int, hidden_size: int = 32
) -> np.ndarray:
    """Label the rows with a random teacher network, so that the task is learnable."""
    z = x @ rng.standard_normal((x.shape[1], hidden_size), np.float32)
    a = np.tanh((z - z.mean(axis=0)) / z.std(axis=0)) if len(z) > 1 else z
    return np.argmax(a @ rng.standard_normal((hidden_size, class_count), np.float32), axis=1)
