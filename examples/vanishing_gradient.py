"""Reproduce the vanishing gradient of Nielsen's chapter 5: the earlier a sigmoid layer, the more slowly it learns.

As in the book, training is 500 steps of batch gradient descent on 1,000 images, and a layer's speed is ‖∂C/∂b‖.
"""

from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
from matplotlib.figure import Figure
from mnist import create_parser, parse_positive_integer
from nielsen import EXPERIMENTS, create_network

import deltaprop as dp


def record_gradient_norms(depth: int, seed: int, images: np.ndarray, labels: np.ndarray, steps: int) -> np.ndarray:
    """Return each hidden layer's ‖∂C/∂b‖ before each step, with shape (steps, depth)."""
    experiment = EXPERIMENTS[f"depth-{depth}"]
    net, norms = create_network(experiment, seed), []
    for _ in range(steps):
        norms.append([np.linalg.norm(gradient) for gradient in net.backprop(images, labels).grad_biases[:-1]])
        weight_decay = experiment.lmbda / len(labels)
        net.fit(images, labels, optimizer=dp.SGD(experiment.eta), batch_size=None, epochs=1, weight_decay=weight_decay)
    return np.array(norms)


def plot_gradient_norms(runs: dict[int, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    for ax, (depth, run) in zip(figure.subplots(ncols=len(runs), sharey=True), runs.items(), strict=True):
        ax.semilogy(run, label=[f"hidden layer {l + 1}" for l in range(depth)])
        ax.set(title=f"{depth} hidden layers", xlabel="step", ylabel="‖∂C/∂b‖")
        ax.label_outer()
    figure.legend(*ax.get_legend_handles_labels(), loc="outside right upper", frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument(
        "--seeds", type=parse_positive_integer, default=3, help="number of runs, whose median is reported"
    )
    parser.add_argument("--steps", type=parse_positive_integer, default=500)
    parser.add_argument("--plot", type=Path, help="an image file for the first seed's curves")
    arguments = parser.parse_args()
    images, labels = (array[:1000] for array in arguments.mnist.training)
    first_runs = {}
    print("Gradient norm of the last hidden layer divided by the first's")
    print("hidden layers  at the start  at the end  seconds  at the end, for each seed")
    for depth in 2, 3, 4:
        runs, seconds = [], []
        for seed in range(arguments.seeds):
            start = perf_counter()
            runs.append(record_gradient_norms(depth, seed, images, labels, arguments.steps))
            seconds.append(perf_counter() - start)
        first_runs[depth] = runs[0]
        before, after = ([run[step, -1] / run[step, 0] for run in runs] for step in (0, -1))
        per_seed = " ".join(f"{ratio:.1f}" for ratio in after)
        print(f"{depth:13} {median(before):13.1f} {median(after):11.1f} {median(seconds):8.1f}  {per_seed}")
    if arguments.plot:
        plot_gradient_norms(first_runs, arguments.plot)


if __name__ == "__main__":
    main()
