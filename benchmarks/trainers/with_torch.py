"""PyTorch, eager and compiled, without the overhead of a DataLoader or of Module calls."""

from abc import abstractmethod

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.datasets import Dataset
from benchmarks.trainers.base import BETA1, BETA2, EPSILON, LEARNING_RATE, THREAD_VARIANTS, LibraryTrainer

ACTIVATIONS = {"relu": torch.relu, "tanh": torch.tanh, "sigmoid": torch.sigmoid, "identity": lambda z: z}

# Adam's moments decay into denormals wherever a gradient stays zero.
torch.set_flush_denormal(True)
# Every case and variant recompiles the same function.
torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10**6


class TorchTrainer(LibraryTrainer):
    """The network and the loop over batches."""

    variants = THREAD_VARIANTS

    def __init__(self, dataset: Dataset, threads: int) -> None:
        self.x, self.y = torch.from_numpy(dataset.x), torch.from_numpy(dataset.y)
        self.parameters = [p for w in dataset.weights for p in (torch.tensor(w), torch.zeros(len(w)))]
        self.activation = ACTIVATIONS[dataset.case.activation]
        self.batch_size, self.threads = dataset.case.batch_size, threads
        self.generator = torch.Generator().manual_seed(0)

    @abstractmethod
    def train_step(self, indices: Tensor) -> None:
        """Take one Adam step on the rows at `indices`."""

    def compute_batch_loss(self, parameters: list[Tensor], indices: Tensor) -> Tensor:
        z = functional.linear(self.x.index_select(0, indices), *parameters[:2])
        for w, b in zip(parameters[2::2], parameters[3::2], strict=True):
            z = functional.linear(self.activation(z), w, b)
        return functional.cross_entropy(z, self.y.index_select(0, indices))

    def run_training(self) -> None:
        torch.set_num_threads(self.threads)
        for indices in torch.randperm(len(self.x), generator=self.generator).split(self.batch_size):
            self.train_step(indices)

    @torch.no_grad()
    def compute_loss(self) -> float:
        return self.compute_batch_loss(self.parameters, torch.arange(len(self.x))).item()


class EagerTrainer(TorchTrainer):
    """Autograd and fused Adam."""

    def __init__(self, dataset: Dataset, threads: int) -> None:
        super().__init__(dataset, threads)
        self.optimizer = torch.optim.Adam([p.requires_grad_() for p in self.parameters], LEARNING_RATE, fused=True)

    def train_step(self, indices: Tensor) -> None:
        self.optimizer.zero_grad()
        self.compute_batch_loss(self.parameters, indices).backward()
        self.optimizer.step()


class CompiledTrainer(TorchTrainer):
    """Gather, gradient and Adam in one graph, called from C++. Compiling only the model is slower than eager."""

    def __init__(self, dataset: Dataset, threads: int) -> None:
        super().__init__(dataset, threads)
        self.moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p in self.parameters]
        self.step_count = torch.zeros(())

    @torch.compile(fullgraph=True, dynamic=False, options={"cpp_wrapper": True})
    def train_step(self, indices: Tensor) -> None:
        gradients = torch.func.grad(self.compute_batch_loss)(self.parameters, indices)
        self.step_count.add_(1)
        # Both bias corrections are folded into one scalar, outside the loop over weights.
        rate = LEARNING_RATE * (1 - BETA2**self.step_count).sqrt() / (1 - BETA1**self.step_count)
        for p, g, (m, v) in zip(self.parameters, gradients, self.moments, strict=True):
            m.lerp_(g, 1 - BETA1)
            v.lerp_(g * g, 1 - BETA2)
            p.sub_(rate * m / (v.sqrt() + EPSILON))
