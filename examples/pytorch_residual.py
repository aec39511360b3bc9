"""Import a PyTorch residual MLP, train it on scikit-learn's digits with deltaprop, and export it to PyTorch."""

import argparse

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import deltaprop as dp


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(0.1)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(self.dropout(nn.functional.gelu(self.up(self.norm(x)))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    arguments = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split((images / 16).astype("float32"), labels, random_state=0)
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(64, 128), Block(128), Block(128), Block(128), nn.Linear(128, 10))

    network = dp.from_torch(module, output="softmax", seed=0)
    print(network)
    print(f"Accuracy before training: {network.evaluate(x_test, y_test).accuracy:.4f}")
    network.fit(x, y, optimizer=dp.Adam(1e-3), epochs=arguments.epochs)
    print(f"Accuracy after training: {network.evaluate(x_test, y_test).accuracy:.4f}")

    probabilities = dp.to_torch(network)(torch.from_numpy(x_test))
    print(f"Accuracy in PyTorch: {(probabilities.argmax(1).numpy() == y_test).mean():.4f}")


if __name__ == "__main__":
    main()
