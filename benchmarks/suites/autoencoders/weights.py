"""The initial weights of every library's timed steps, and a learning rate too small to change them."""

from statistics import NormalDist

import numpy as np

from benchmarks.datasets import Dataset

NEGLIGIBLE_RATE = 1e-7
PEER_STEP_COUNT = 2


class InitialWeights:
    """On Gaussian inputs z ~ N(0, 1), so about k latents exceed `cutoff`. Dead latents are scaled by 0.1."""

    def __init__(self, dataset: Dataset, sparsity: str, k: int, dead_fraction: float) -> None:
        (directions,) = dataset.weights
        self.components = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        self.dead_mask = np.arange(len(directions)) % 100 < 100 * dead_fraction
        self.encoder = self.components * np.where(self.dead_mask, 0.1, 1).astype(np.float32)[:, None]
        cutoff = np.full(len(directions), NormalDist().inv_cdf(1 - k / len(directions)), np.float32)
        self.bias, self.threshold = -cutoff * (sparsity == "L1"), cutoff * (sparsity == "JumpReLU")


def create_targets(x: np.ndarray) -> np.ndarray:
    """Return a transcoder's targets. Their values do not affect the time of a step."""
    return np.roll(x, 1, axis=1)
