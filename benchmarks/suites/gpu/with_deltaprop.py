"""deltaprop, with one public `fit` call for each sample, including any transfer of weights."""

import torch

import deltaprop as dp
from benchmarks.datasets import Dataset
from benchmarks.suites.gpu.cases import GpuCase
from benchmarks.trainers.base import LEARNING_RATE, LibraryTrainer
from benchmarks.trainers.with_deltaprop import create_network


def get_device_name(config: GpuCase, precision: str) -> str:
    return f"{'cuda' if config.on_gpu else 'interpreter'}:{precision}"


class GpuNetworkTrainer(LibraryTrainer):
    """The inputs are a CUDA tensor, like the peers'. Each model has its own shuffles."""

    def __init__(self, dataset: Dataset, config: GpuCase) -> None:
        self.config, self.x, self.y = config, torch.from_numpy(dataset.x).to(config.torch_device), dataset.y
        self.nets = [create_network(dataset) for _ in range(config.model_count)]
        for net in self.nets:
            net.device = get_device_name(config, "tf32")
        self.run_training()  # Only the second call batches all models, and captures their CUDA graphs.

    def run_training(self) -> None:
        options = {"batch_size": self.config.case.batch_size, "epochs": self.config.epochs, "progress": False}
        dp.fit_networks(self.nets, self.x, self.y, optimizer=dp.Adam(LEARNING_RATE), **options)

    def compute_loss(self) -> float:
        return self.nets[0].cost(self.x, self.y)


class GpuAutoencoderTrainer(LibraryTrainer):
    """The estimator reads host memory, so unlike the peers' its time includes the input transfer."""

    def __init__(self, dataset: Dataset, config: GpuCase) -> None:
        self.x, self.batch_size = dataset.x, config.case.batch_size
        self.model = dp.SparseAutoencoder(
            config.case.sizes[1], dp.TopK(config.k), batch_size=self.batch_size, max_iter=config.epochs,
            learning_rate=LEARNING_RATE, scale_inputs=False, dead_after=None, log_every=10**9, warm_start=True,
            random_state=0, progress=False, device=get_device_name(config, "bfloat16"),
        )  # fmt: skip

    def run_training(self) -> None:
        self.model.fit(self.x)

    def compute_loss(self) -> float:
        return self.model.evaluate(self.x[: self.batch_size]).mse * self.x.shape[1] / 2
