"""Minimize UFLDL's full-batch objective J(W, b) by manual gradient descent, by `fit` with SGD, and by L-BFGS."""

from time import perf_counter

from mnist import Digits, create_parser, parse_positive_integer

import deltaprop as dp

ALPHA, LAMBDA = 5.0, 1e-4


def train_manually(net: dp.Network, digits: Digits, iterations: int) -> None:
    """W := W - α (ΔW / m + λ W) and b := b - α Δb / m, where ΔW and Δb sum the m samples' gradients."""
    for _ in range(iterations):
        step = net.backprop(*digits)  # Its gradients are ΔW / m and Δb / m.
        for l in range(len(net.weights)):
            net.weights[l] -= ALPHA * (step.grad_weights[l] + LAMBDA * net.weights[l])
            net.biases[l] -= ALPHA * step.grad_biases[l]


def train_with_sgd(net: dp.Network, digits: Digits, iterations: int) -> None:
    net.fit(*digits, optimizer=dp.SGD(ALPHA), batch_size=None, epochs=iterations, weight_decay=LAMBDA)


def train_with_lbfgs(net: dp.Network, digits: Digits, iterations: int) -> None:
    net.fit(*digits, optimizer=dp.LBFGS(), epochs=iterations, weight_decay=LAMBDA)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--rows", type=parse_positive_integer, default=10_000, help="number of training images")
    parser.add_argument("--iterations", type=parse_positive_integer, default=400)
    arguments = parser.parse_args()
    digits = Digits(*(array[: arguments.rows] for array in arguments.mnist.training))
    print("method                  J  test accuracy  seconds")
    for method in train_manually, train_with_sgd, train_with_lbfgs:
        net = dp.Network([784, 30, 10], "sigmoid", "sigmoid", "quadratic", init="small", seed=0)
        start = perf_counter()
        method(net, digits, arguments.iterations)
        seconds = perf_counter() - start
        cost, accuracy = net.cost(*digits, weight_decay=LAMBDA), net.evaluate(*arguments.mnist.test).accuracy
        print(f"{method.__name__:16} {cost:8.5f} {100 * accuracy:14.2f} {seconds:8.1f}")


if __name__ == "__main__":
    main()
