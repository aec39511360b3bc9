"""A TopK autoencoder in PyTorch, with a dense backward pass and with a sparse one. Each epoch is a CUDA graph."""

from abc import abstractmethod

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.datasets import Dataset
from benchmarks.suites.gpu.cases import GpuCase
from benchmarks.suites.gpu.with_torch import Batch, EpochTrainer, capture_graph
from benchmarks.trainers.base import LEARNING_RATE


@torch.compile(dynamic=False)
def project_gradient(gradient: Tensor, directions: Tensor) -> None:
    gradient.sub_((gradient * directions).sum(1, keepdim=True) * directions)


@torch.compile(dynamic=False)
def normalize_rows(directions: Tensor) -> None:
    directions.div_(directions.norm(dim=1, keepdim=True))


def compute_half_squared_error(outputs: Tensor, x: Tensor) -> Tensor:
    return (outputs - x).square().sum() / (2 * len(x))


class AutoencoderTrainer(EpochTrainer):
    """Matmuls use bfloat16. Weights and Adam's moments are float32, and decoder rows have unit norm."""

    def __init__(self, dataset: Dataset, config: GpuCase) -> None:
        super().__init__(config, dataset.x)
        (self.x,), (width, latents, _) = self.data, config.case.sizes
        directions = functional.normalize(torch.randn(latents, width, device=self.x.device))
        parameters = directions, self.x.new_zeros(latents), directions.clone(), self.x.new_zeros(width)
        self.encoder, self.encoder_bias, self.decoder, self.decoder_bias = (p.requires_grad_() for p in parameters)
        self.optimizer = torch.optim.Adam(parameters, LEARNING_RATE, fused=True, capturable=config.on_gpu)

    @abstractmethod
    def backward(self, x: Tensor) -> None:
        """Set every parameter's gradient."""

    def train_step(self, batch: Batch) -> None:
        self.optimizer.zero_grad()
        self.backward(*batch)
        project_gradient(self.decoder.grad, self.decoder.detach())
        self.optimizer.step()
        normalize_rows(self.decoder.detach())

    def encode_batch(self, x: Tensor) -> tuple[Tensor, Tensor]:
        z = functional.linear(x.bfloat16(), self.encoder.bfloat16(), self.encoder_bias.bfloat16())
        values, latents = z.topk(self.config.k, sorted=False)
        return values.relu(), latents

    def compute_dense_loss(self, x: Tensor) -> Tensor:
        values, latents = self.encode_batch(x)
        a = values.new_zeros(len(x), len(self.decoder)).scatter(1, latents, values)
        return compute_half_squared_error(a @ self.decoder.bfloat16() + self.decoder_bias, x)

    @torch.no_grad()
    def compute_loss(self) -> float:
        return self.compute_dense_loss(self.x[: self.config.case.batch_size]).item()


class DenseTrainer(AutoencoderTrainer):
    def __init__(self, dataset: Dataset, config: GpuCase) -> None:
        super().__init__(dataset, config)
        self.compiled_loss = torch.compile(self.compute_dense_loss, dynamic=False)
        self.run_epoch = capture_graph(config, self.train_epoch)

    def backward(self, x: Tensor) -> None:
        self.compiled_loss(x).backward()


class SparseTrainer(AutoencoderTrainer):
    """Only the encoder's matmul is dense. Both weight gradients are sums over active entries, sorted by latent."""

    def __init__(self, dataset: Dataset, config: GpuCase) -> None:
        super().__init__(dataset, config)
        self.latent_indices = torch.arange(len(self.decoder), device=self.x.device)
        self.compute_dot_products = torch.compile(
            lambda error, w, latents: (error[:, None] * w[latents]).sum(2), dynamic=False
        )
        self.run_epoch = capture_graph(config, self.train_epoch)

    @torch.no_grad()
    def backward(self, x: Tensor) -> None:
        values, latents = self.encode_batch(x)
        a, decoder = values.float(), self.decoder.detach()
        outputs = functional.embedding_bag(latents, decoder, mode="sum", per_sample_weights=a) + self.decoder_bias
        error = (outputs - x) / len(x)
        delta = self.compute_dot_products(error, decoder, latents) * (a > 0)
        sorted_latents, entries = latents.flatten().sort()
        rows, offsets = entries // self.config.k, torch.searchsorted(sorted_latents, self.latent_indices)
        self.encoder.grad, self.decoder.grad = (
            functional.embedding_bag(rows, dense, offsets, mode="sum", per_sample_weights=sparse.flatten()[entries])
            for sparse, dense in ((delta, x), (a, error))
        )
        self.encoder_bias.grad = torch.zeros_like(self.encoder_bias).index_add_(0, latents.flatten(), delta.flatten())
        self.decoder_bias.grad = error.sum(0)
