"""sparsify's model and optimizers, with the step of its trainer, which itself requires a language model."""

import numpy as np
import torch
from schedulefree import ScheduleFreeWrapper
from sparsify import SparseCoder, SparseCoderConfig
from sparsify.sign_sgd import SignSGD

from benchmarks.datasets import Dataset
from benchmarks.harness.workload import Variant, Workload
from benchmarks.suites.autoencoders.weights import NEGLIGIBLE_RATE, PEER_STEP_COUNT, InitialWeights, create_targets

RATES_AT_16384 = {"signum": 5e-3, "adam": 2e-4}


class SparsifyTrainer:
    def __init__(self, width: int, latent_count: int, k: int, optimizer: str, rate: float, **options: bool) -> None:
        torch.manual_seed(0)
        self.model = SparseCoder(
            width, SparseCoderConfig(num_latents=latent_count, k=k, **options), "cpu", torch.float32
        )
        if optimizer == "adam":
            self.optimizer = torch.optim.Adam(self.model.parameters(), rate, fused=True)
        else:
            self.optimizer = ScheduleFreeWrapper(SignSGD(self.model.parameters(), rate), momentum=0.95)
            self.optimizer.train()

    def train_step(
        self, x: torch.Tensor, y: torch.Tensor | None = None, dead_mask: torch.Tensor | None = None
    ) -> float:
        if y is None:  # sparsify does not normalize a transcoder's decoder.
            self.model.set_decoder_norm_to_unit_norm()
        output = self.model(x, y, dead_mask=dead_mask)
        (output.fvu + output.auxk_loss / 32).backward()
        if y is None:
            self.model.remove_gradient_parallel_to_decoder_directions()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float((output.latent_acts > 0).sum() / len(x))


def build_step(dataset: Dataset, sparsity: str, k: int, dead_fraction: float, **options: bool) -> Workload:
    initial = InitialWeights(dataset, sparsity, k, dead_fraction)
    x = dataset.x[: PEER_STEP_COUNT * dataset.case.batch_size]
    arrays = (x, create_targets(x)) if options.get("transcode") else (x,)
    batches = list(zip(*(torch.from_numpy(rows).split(dataset.case.batch_size) for rows in arrays), strict=True))
    mask = torch.from_numpy(initial.dead_mask) if dead_fraction else None

    def create_variant(optimizer: str) -> Variant:
        trainer = SparsifyTrainer(*dataset.case.sizes, k, optimizer, NEGLIGIBLE_RATE, **options)
        trainer.model.encoder.weight.data.copy_(torch.from_numpy(initial.encoder))
        trainer.model.W_dec.data.copy_(torch.from_numpy(initial.components))
        return Variant(lambda: [trainer.train_step(*batch, dead_mask=mask) for batch in batches], optimizer)

    return Workload(list(map(create_variant, RATES_AT_16384)), lambda l0s: l0s[-1], step_count=PEER_STEP_COUNT)


def train_weights(
    batches: list[np.ndarray], latent_count: int, k: int, optimizer: str, rate_scale: float,
    target_batches: list[np.ndarray] | None = None,
) -> tuple[np.ndarray | None, ...]:  # fmt: skip
    """Return the weights after one epoch at `rate_scale` times the default rate. Adam warms up, then decays.

    With `target_batches`, they are a skip transcoder's.
    """
    options = dict.fromkeys(("transcode", "skip_connection"), bool(target_batches))
    rate = rate_scale * RATES_AT_16384[optimizer] / (latent_count / 2**14) ** 0.5
    trainer, batch_count = (
        SparsifyTrainer(batches[0].shape[1], latent_count, k, optimizer, rate, **options),
        len(batches),
    )
    model = trainer.model
    model.b_dec.data = torch.from_numpy((target_batches or batches)[0]).float().mean(0)
    if target_batches:
        model.encoder.bias.data = -model.encoder.weight.data @ torch.from_numpy(batches[0]).float().mean(0)
    for step_index, x in enumerate(batches):
        if optimizer == "adam":
            schedule_factor = min(10 * (step_index + 1) / batch_count, (batch_count - step_index) / (0.9 * batch_count))
            trainer.optimizer.param_groups[0]["lr"] = rate * schedule_factor
        arrays = (x, target_batches[step_index]) if target_batches else (x,)
        trainer.train_step(*(torch.from_numpy(rows).float() for rows in arrays))
    if optimizer == "signum":
        trainer.optimizer.eval()
    bias = model.encoder.bias - (0 if target_batches else model.encoder.weight @ model.b_dec)
    weights = tuple(each.detach().numpy() for each in (model.encoder.weight, bias, model.W_dec, model.b_dec))
    return (*weights, None, model.W_skip.detach().numpy()) if target_batches else weights
