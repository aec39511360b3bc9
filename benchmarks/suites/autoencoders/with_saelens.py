"""SAELens's own models and trainer."""

from typing import Any

import numpy as np
import sae_lens
import torch
from sae_lens.config import SAETrainerConfig
from sae_lens.training.sae_trainer import SAETrainer

import deltaprop as dp
from benchmarks.datasets import Dataset
from benchmarks.harness.workload import Variant, Workload
from benchmarks.suites.autoencoders.weights import NEGLIGIBLE_RATE, PEER_STEP_COUNT, InitialWeights

DEFAULT_RATE = 3e-4
CLASS_PREFIXES = {"L1": "Standard"}


def _create_trainer(
    sparsity: str, width: int, latent_count: int, model_options: dict[str, Any], **options: Any
) -> SAETrainer:
    torch.manual_seed(0)
    class_name = f"{CLASS_PREFIXES.get(sparsity, sparsity)}TrainingSAE"
    config = getattr(sae_lens, f"{class_name}Config")(d_in=width, d_sae=latent_count, **model_options)
    model = getattr(sae_lens, class_name)(config)
    return SAETrainer(SAETrainerConfig(lr_end=0.0, **options), model, iter(()))


def build_step(dataset: Dataset, sparsity: str, k: int, dead_fraction: float) -> Workload:
    initial, batch_size = InitialWeights(dataset, sparsity, k, dead_fraction), dataset.case.batch_size
    batches = torch.from_numpy(dataset.x).split(batch_size)[:PEER_STEP_COUNT]

    def create_variant(sparse: bool) -> Variant:
        options = ({"k": k} if "TopK" in sparsity else {}) | ({"use_sparse_activations": True} if sparse else {})
        if sparsity == "MatryoshkaBatchTopK":
            options["matryoshka_widths"] = list(dp.MatryoshkaBatchTopK().resolve_widths(dataset.case.sizes[1]))
        schedule = {"total_training_samples": 10**9, "train_batch_size_samples": batch_size, "lr": NEGLIGIBLE_RATE}
        trainer = _create_trainer(sparsity, *dataset.case.sizes, options, **schedule)
        weights = {"W_enc": initial.encoder.T, "W_dec": initial.components, "b_enc": initial.bias}
        for name, value in (weights | ({"threshold": initial.threshold} if sparsity == "JumpReLU" else {})).items():
            getattr(trainer.sae, name).data = torch.tensor(value).contiguous()
        trainer.n_forward_passes_since_fired[initial.dead_mask] = 10**6
        return Variant(lambda: [trainer.step(x) for x in batches], "sparse activations" if sparse else "dense")

    def compute_l0(outputs: list[Any]) -> float:
        return float((outputs[-1].feature_acts.to_dense() > 0).sum() / batch_size)

    variants = [create_variant(sparse) for sparse in ((False, True) if sparsity == "TopK" else (False,))]
    return Workload(variants, compute_l0, step_count=PEER_STEP_COUNT)


def train_weights(batches: list[np.ndarray], latent_count: int, k: int, rate_scale: float) -> tuple[np.ndarray, ...]:
    """Return the weights after one epoch at `rate_scale` times the default rate, with SAELens's advised schedule."""
    (batch_size, width), batch_count = batches[0].shape, len(batches)
    trainer = _create_trainer(
        "TopK", width, latent_count, {"k": k, "normalize_activations": "expected_average_only_in"},
        total_training_samples=batch_count * batch_size, train_batch_size_samples=batch_size,
        lr=rate_scale * DEFAULT_RATE, lr_warm_up_steps=batch_count // 20, lr_decay_steps=batch_count // 5,
        n_batches_for_norm_estimate=8,
    )  # fmt: skip
    trainer.data_provider = (torch.from_numpy(x).float() for x in batches[:8] + batches)
    model = trainer.fit()
    norms = model.W_dec.norm(dim=1)  # SAELens selects and decodes as if decoder rows had unit norm.
    encoder, bias = model.W_enc.T * norms[:, None], (model.b_enc - model.b_dec @ model.W_enc) * norms
    return tuple(each.detach().numpy() for each in (encoder, bias, model.W_dec / norms[:, None], model.b_dec))
