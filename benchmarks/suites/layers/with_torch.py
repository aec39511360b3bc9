"""PyTorch, eager with SparseAdam and compiled, without the overhead of a DataLoader or of Module calls."""

from abc import abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.suites.layers.cases import (
    NORM_EPSILON,
    NORM_MOMENTUM,
    SINE_FREQUENCY,
    LayeredDataset,
    compute_outputs,
    create_parameters,
)
from benchmarks.trainers.base import BETA1, BETA2, EPSILON, LEARNING_RATE, THREAD_VARIANTS, LibraryTrainer
from benchmarks.trainers.with_torch import ACTIVATIONS


class TorchFunctions:
    """The operations of one forward pass. Batch normalisation updates `statistics` in place."""

    activations: ClassVar[dict[str, Any]] = ACTIVATIONS | {
        "gelu": functional.gelu,
        "silu": functional.silu,
        "sine": lambda z: torch.sin(SINE_FREQUENCY * z),
    }
    linear, dropout = staticmethod(functional.linear), staticmethod(functional.dropout)

    def __init__(self, statistics: list[Tensor]) -> None:
        self.statistics = list(statistics)

    def layer_norm(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return functional.layer_norm(x, scale.shape, scale, shift, NORM_EPSILON)

    def rms_norm(self, x: Tensor, scale: Tensor) -> Tensor:
        return functional.rms_norm(x, scale.shape, scale, NORM_EPSILON)

    def batch_norm(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        mean, variance = self.statistics.pop(0), self.statistics.pop(0)
        return functional.batch_norm(x, mean, variance, scale, shift, True, NORM_MOMENTUM, NORM_EPSILON)


class FunctionalTorchFunctions(TorchFunctions):
    """Appends the batch statistics to `statistics`, because `torch.func` allows no update in place."""

    def batch_norm(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        variance, mean = torch.var_mean(x, 0, correction=0)
        self.statistics += [mean.detach(), variance.detach()]
        return (x - mean) * (torch.rsqrt(variance + NORM_EPSILON) * scale) + shift


class TorchLayeredTrainer(LibraryTrainer):
    """The network and the loop over batches."""

    variants = THREAD_VARIANTS

    def __init__(self, dataset: LayeredDataset, threads: int) -> None:
        self.case, self.threads, self.losses = dataset.case, threads, []
        self.rows, self.x, self.y = map(torch.from_numpy, (dataset.get_table_rows(), dataset.x, dataset.y))
        parameters, statistics, table = create_parameters(self.case)
        self.parameters = [torch.tensor(p.T.copy()) for p in parameters]
        self.statistics, self.table = list(map(torch.tensor, statistics)), torch.tensor(table)

    @abstractmethod
    def train_step(self, indices: Tensor) -> Tensor:
        """Take one Adam step on the rows at `indices`, and return their loss."""

    def compute_batch_loss(
        self, functions: TorchFunctions, parameters: list[Tensor], vectors: Tensor | None, indices: Tensor
    ) -> Tensor:
        x, y = self.x.index_select(0, indices), self.y.index_select(0, indices)
        x = x if vectors is None else torch.cat([vectors.flatten(1), x], 1)
        outputs = compute_outputs(functions, self.case, parameters, x)
        if self.case.is_regression:
            return functional.mse_loss(outputs, y, reduction="sum") / (2 * len(y))
        return functional.cross_entropy(outputs, y)

    def run_training(self) -> None:
        torch.set_num_threads(self.threads)
        self.losses = [self.train_step(i) for i in torch.randperm(len(self.x)).split(self.case.batch_size)]

    def compute_loss(self) -> float:
        return torch.stack(self.losses).mean().item()


class EagerLayeredTrainer(TorchLayeredTrainer):
    """Autograd, fused Adam, and SparseAdam."""

    def __init__(self, dataset: LayeredDataset, threads: int) -> None:
        super().__init__(dataset, threads)
        self.optimizers = [torch.optim.Adam([p.requires_grad_() for p in self.parameters], LEARNING_RATE, fused=True)]
        if self.case.level_counts:
            self.optimizers.append(torch.optim.SparseAdam([self.table.requires_grad_()], LEARNING_RATE))

    def train_step(self, indices: Tensor) -> Tensor:
        vectors = functional.embedding(self.rows[indices], self.table, sparse=True) if self.case.level_counts else None
        (loss := self.compute_batch_loss(TorchFunctions(self.statistics), self.parameters, vectors, indices)).backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()


class CompiledLayeredTrainer(TorchLayeredTrainer):
    """The forward pass, the backward pass and the update are compiled. Duplicate rows are summed in a buffer."""

    def __init__(self, dataset: LayeredDataset, threads: int) -> None:
        super().__init__(dataset, threads)
        self.moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p in self.parameters]
        self.table_state, self.step_count = [torch.zeros_like(self.table) for _ in range(3)], torch.zeros(())

    @torch.compile(fullgraph=True, dynamic=False, options={"cpp_wrapper": True})
    def train_step(self, indices: Tensor) -> Tensor:
        rows = self.rows[indices].flatten()
        vectors = self.table[rows].view(len(indices), -1) if self.case.level_counts else None
        loss, gradients = self.compute_gradients(vectors, indices)
        with torch.no_grad():
            self.step_count.add_(1)
            rate = LEARNING_RATE * (1 - BETA2**self.step_count).sqrt() / (1 - BETA1**self.step_count)
            for p, g, (m, v) in zip(self.parameters, gradients, self.moments, strict=False):
                p.sub_(rate * m.lerp_(g, 1 - BETA1) / (v.lerp_(g * g, 1 - BETA2).sqrt() + EPSILON))
            if vectors is not None:
                m, v, buffer = self.table_state
                g = buffer.index_add_(0, rows, gradients[-1].reshape(len(rows), -1))[rows]
                m_rows, v_rows = m[rows].lerp(g, 1 - BETA1), v[rows].lerp(g * g, 1 - BETA2)
                self.table[rows] = vectors.view(len(rows), -1) - rate * m_rows / (v_rows.sqrt() + EPSILON)
                m[rows], v[rows], buffer[rows] = m_rows, v_rows, 0
        return loss

    def compute_gradients(self, vectors: Tensor | None, indices: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the loss, and the gradients of the parameters and of `vectors`."""

        def compute_loss(arrays: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            functions = FunctionalTorchFunctions([])
            loss = self.compute_batch_loss(functions, arrays, None if vectors is None else arrays[-1], indices)
            return loss, functions.statistics

        arrays = self.parameters if vectors is None else [*self.parameters, vectors]
        gradients, (loss, statistics) = torch.func.grad_and_value(compute_loss, has_aux=True)(arrays)
        for running, new in zip(self.statistics, statistics, strict=True):
            running.lerp_(new, NORM_MOMENTUM)
        return loss, gradients
