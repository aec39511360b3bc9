"""PyTorch's networks: eager, with the epoch in a CUDA graph, and compiled with the epoch in a CUDA graph."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.datasets import Dataset
from benchmarks.suites.gpu.cases import GpuCase
from benchmarks.trainers.base import LEARNING_RATE, LibraryTrainer
from benchmarks.trainers.with_torch import ACTIVATIONS, CompiledTrainer

Batch = Sequence[Tensor]

torch.set_float32_matmul_precision("high")  # TF32


def capture_graph(config: GpuCase, function: Callable[[], None]) -> Callable[[], None]:
    """Warm up `function` on a side stream, as capture requires, and return the captured graph's replay."""
    if not config.on_gpu:
        function()
        return function
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        function()
    return graph.replay


class EpochTrainer(LibraryTrainer):
    """The data is on the device. An epoch first shuffles all of it for each model, so that no step gathers."""

    def __init__(self, config: GpuCase, *data: np.ndarray) -> None:
        if not config.on_gpu:
            torch.compiler.set_stance(force_backend="aot_eager")  # Inductor on the CPU would take minutes.
        self.config, self.run_epoch = config, self.train_epoch
        self.data = [torch.from_numpy(array).to(config.torch_device) for array in data]
        self.order = (
            torch.arange(config.case.row_count, device=config.torch_device).repeat(config.model_count, 1).squeeze(0)
        )

    @abstractmethod
    def train_step(self, batch: Batch) -> None:
        """Take one Adam step."""

    def train_epoch(self) -> None:
        batches = (array[self.order].split(self.config.case.batch_size, self.order.ndim - 1) for array in self.data)
        for batch in zip(*batches, strict=True):
            self.train_step(batch)

    def run_training(self) -> None:
        for _ in range(self.config.epochs):
            self.order.copy_(torch.rand(self.order.shape, device=self.order.device).argsort())
            self.run_epoch()
        if self.config.on_gpu:
            torch.cuda.synchronize()


class TorchNetworkTrainer(EpochTrainer):
    """An ensemble's parameters are stacked for batched matmuls."""

    def __init__(self, dataset: Dataset, config: GpuCase) -> None:
        self.activation = ACTIVATIONS[config.case.activation]
        super().__init__(config, dataset.x, dataset.y)
        self.parameters = []
        for w in (torch.tensor(w, device=config.torch_device) for w in dataset.weights):
            stacked = w.repeat(config.model_count, 1, 1), w.new_zeros(config.model_count, 1, len(w))
            self.parameters += stacked if config.model_count > 1 else (w, w.new_zeros(len(w)))

    def compute_batch_loss(self, parameters: list[Tensor], batch: Batch) -> Tensor:
        """Return the sum of the models' losses."""
        a, y = batch
        for layer, (w, b) in enumerate(zip(parameters[::2], parameters[1::2], strict=True)):
            a = self.activation(a) if layer else a
            a = torch.baddbmm(b, a, w.mT) if w.ndim == 3 else functional.linear(a, w, b)
        mean = functional.cross_entropy(a.flatten(0, -2), y.flatten())
        return mean * len(y) if y.ndim == 2 else mean

    @torch.no_grad()
    def compute_loss(self) -> float:
        first_model = [p[0].squeeze(0) if self.config.model_count > 1 else p for p in self.parameters]
        return self.compute_batch_loss(first_model, self.data).item()


class EagerGpuTrainer(TorchNetworkTrainer):
    """Autograd and fused Adam."""

    def __init__(self, dataset: Dataset, config: GpuCase, capturable: bool = False) -> None:
        super().__init__(dataset, config)
        parameters = [p.requires_grad_() for p in self.parameters]
        self.optimizer = torch.optim.Adam(parameters, LEARNING_RATE, fused=True, capturable=capturable)

    def train_step(self, batch: Batch) -> None:
        self.optimizer.zero_grad()
        self.compute_batch_loss(self.parameters, batch).backward()
        self.optimizer.step()


class GraphTrainer(EagerGpuTrainer):
    def __init__(self, dataset: Dataset, config: GpuCase) -> None:
        super().__init__(dataset, config, capturable=config.on_gpu)
        self.run_epoch = capture_graph(config, self.train_epoch)


class CompiledGraphTrainer(TorchNetworkTrainer):
    """The gradient and Adam are compiled together, as on the CPU."""

    train_step = torch.compile(CompiledTrainer.train_step.__wrapped__, fullgraph=True, dynamic=False)

    def __init__(self, dataset: Dataset, config: GpuCase) -> None:
        super().__init__(dataset, config)
        self.moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p in self.parameters]
        self.step_count = torch.zeros((), device=config.torch_device)
        self.run_epoch = capture_graph(config, self.train_epoch)
