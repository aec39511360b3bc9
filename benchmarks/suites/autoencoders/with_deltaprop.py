"""deltaprop's estimator, including its input validation and shuffling."""

import numpy as np

import deltaprop as dp
from benchmarks.datasets import Dataset
from benchmarks.harness.workload import Variant, Workload
from benchmarks.suites.autoencoders.weights import NEGLIGIBLE_RATE, InitialWeights, create_targets


def build_step(
    dataset: Dataset,
    sparsity: str,
    k: int,
    dead_fraction: float,
    transcode: bool = False,
    skip_connection: bool = False,
) -> Workload:
    initial, x, batch_size = InitialWeights(dataset, sparsity, k, dead_fraction), dataset.x, dataset.case.batch_size
    activation = getattr(dp, sparsity)(k) if "TopK" in sparsity else getattr(dp, sparsity)()
    options = {"dead_after": 8 * batch_size} if dead_fraction else {}
    options |= {"skip_weights": np.zeros((x.shape[1], x.shape[1]))} if skip_connection else {}
    estimator, arrays = (dp.Transcoder, (x, create_targets(x))) if transcode else (dp.SparseAutoencoder, (x,))
    model = estimator.from_weights(
        activation, initial.encoder, initial.bias, initial.components, np.zeros(x.shape[1]), initial.threshold,
        batch_size=batch_size, learning_rate=NEGLIGIBLE_RATE, **options,
    )  # fmt: skip
    model.partial_fit(*(rows[: 8 * batch_size] for rows in arrays))  # The scaled-down latents now count as dead.
    variant = Variant(lambda: model.partial_fit(*arrays))
    return Workload([variant], lambda _: model.transform(x[:256]).nnz / 256, step_count=dataset.case.batch_count)
