"""How well one pass over SAELens's synthetic data recovers its true features, with and without load balancing."""

from functools import lru_cache

import numpy as np

import deltaprop as dp
from benchmarks.harness.benchmark import DELTAPROP, Benchmark, Implementation, Limit
from benchmarks.harness.workload import Metrics, Variant, Workload

ROW_COUNT, ROWS_PER_DRAW = 1 << 20, 8192
MIN_CORRELATION = 0.92
K_BY_MODEL = {"default": 10, "heavy tail": 5, "hierarchy": 7}  # The mean number of active features, rounded.


def define_recovery_benchmarks() -> list[Benchmark]:
    benchmarks = []
    for model_name in K_BY_MODEL:
        for sparsity in "TopK", "BatchTopK", "MatryoshkaBatchTopK":
            builder, keywords = f"{__name__}:build_training", {"model_name": model_name, "sparsity": sparsity}
            subject = Implementation(DELTAPROP, builder, keywords)
            unbalanced = Implementation("load_balancing=0", builder, keywords | {"load_balancing": 0})
            targets = (Limit(1 - MIN_CORRELATION),) if model_name == "default" else ()
            benchmarks.append(Benchmark(f"{sparsity}, {model_name}", subject, (unbalanced,), targets, round_count=1))
    return benchmarks


@lru_cache(maxsize=1)
def sample_model(model_name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and the true features."""
    import torch
    from sae_lens import synthetic

    heavy_tail = synthetic.ZipfianFiringProbabilityConfig(exponent=0.7, max_prob=0.3, min_prob=0.001)
    hierarchy = {  # Under the default probabilities, a child would be active on almost all rows of its parent.
        "hierarchy": synthetic.HierarchyConfig(32, branching_factor=3, max_depth=2, compensate_probabilities=True),
        "firing_probability": synthetic.ZipfianFiringProbabilityConfig(exponent=0.5, max_prob=0.3, min_prob=0.002),
    }
    feature_count, width, options = {
        "default": (768, 96, {}),
        "heavy tail": (768, 96, {"std_firing_magnitudes": 0.25, "firing_probability": heavy_tail}),
        "hierarchy": (512, 128, {"std_firing_magnitudes": 0.15, **hierarchy}),
    }[model_name]
    torch.manual_seed(0)
    model = synthetic.SyntheticModel(synthetic.SyntheticModelConfig(feature_count, width, seed=0, **options))
    x = torch.cat([model.sample(ROWS_PER_DRAW) for _ in range(ROW_COUNT // ROWS_PER_DRAW)])
    return x.numpy(), model.feature_dict.feature_vectors.detach().numpy()


def build_training(model_name: str, sparsity: str, **options: float) -> Workload:
    import torch
    from sae_lens.synthetic import mean_correlation_coefficient

    (x, features), activation = sample_model(model_name), getattr(dp, sparsity)(K_BY_MODEL[model_name])
    model = dp.SparseAutoencoder(len(features), activation, max_iter=1, random_state=0, **options)

    def evaluate_model(seconds: float, model: dp.SparseAutoencoder) -> Metrics:
        correlation = mean_correlation_coefficient(torch.tensor(model.components_), torch.tensor(features))
        return {"1 - mean correlation": 1 - correlation, "time": seconds}

    return Workload([Variant(lambda: model.fit(x))], get_metrics=evaluate_model)
