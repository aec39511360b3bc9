"""One epoch of TopK training by each library on the same real activations, evaluated on a test set."""

from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

import deltaprop as dp
from benchmarks.harness.benchmark import DELTAPROP, Benchmark, Implementation
from benchmarks.harness.workload import Metrics, Variant, Workload

LATENT_COUNT, K, BATCH_SIZE = 4096, 32, 1024

# The peers' default learning rates suit far longer runs, so each peer also runs at multiples of its default.
PEERS = {
    **{f"sparsify-signum-x{n:g}": {"library": "sparsify", "optimizer": "signum", "rate_scale": n} for n in (0.3, 1)},
    **{f"sparsify-adam-x{n}": {"library": "sparsify", "optimizer": "adam", "rate_scale": n} for n in (1, 3, 10)},
    **{f"saelens-x{n}": {"library": "saelens", "rate_scale": n} for n in (1, 3, 10)},
}


def define_quality_cases(directory: Path) -> dict[str, list[Benchmark]]:
    """`directory` contains "train" and "test", with shards of shape (sequences, positions, width).

    If it also contains "train_targets" and "test_targets", the models are skip transcoders, which SAELens cannot train.
    """
    cases = {}
    for name, keywords in {DELTAPROP: {"library": DELTAPROP}, **PEERS}.items():
        if keywords["library"] == "saelens" and _find_targets(directory, "train"):
            continue
        trainer = Implementation(
            keywords["library"], f"{__name__}:build_training", {"directory": directory, **keywords}
        )
        subject, peers = (None, (trainer,)) if name in PEERS else (trainer, ())
        cases[name] = [Benchmark(f"{name}, {LATENT_COUNT:,} latents, k = {K}", subject, peers, round_count=1)]
    return cases


def _find_targets(directory: Path, split: str) -> Path | None:
    return path if (path := directory / f"{split}_targets").exists() else None


def _open_split(directory: Path, split: str, skip: int = 0) -> dp.Activations:
    return dp.Activations(directory / split, targets=_find_targets(directory, split), skip=skip)


def build_training(directory: Path, library: str, **options: Any) -> Workload:
    """The training rows include each sequence's first token."""
    data = _open_split(directory, "train")
    rows = np.concatenate(list(data.blocks()))
    rows = rows[np.random.default_rng(0).permutation(len(rows))[: len(rows) // BATCH_SIZE * BATCH_SIZE]]
    (x, y), module = data.split_rows(rows), import_module(f"{__package__}.with_{library}")
    estimator = dp.Transcoder if data.target_width else dp.SparseAutoencoder

    def train_model() -> Any:
        if library == DELTAPROP:
            model = estimator(LATENT_COUNT, dp.TopK(K), batch_size=BATCH_SIZE, max_iter=1, random_state=0)
            return model.set_params(skip_connection=True).fit(x, y) if data.target_width else model.fit(x)
        batch_count = len(x) // BATCH_SIZE
        targets = {"target_batches": np.split(y, batch_count)} if data.target_width else {}
        weights = module.train_weights(np.split(x, batch_count), LATENT_COUNT, K, **options, **targets)
        return estimator.from_weights(dp.TopK(K), *weights)

    def evaluate_model(seconds: float, model: Any) -> Metrics:
        all_tokens, later_tokens = (model.evaluate(_open_split(directory, "test", skip)) for skip in (0, 1))
        return {
            "FVU": 1 - all_tokens.explained_variance,
            "FVU without first tokens": 1 - later_tokens.explained_variance,
            "dead fraction": all_tokens.dead_fraction,
            "L0": all_tokens.l0,
            "time": seconds,
        }

    return Workload([Variant(train_model)], get_metrics=evaluate_model)
