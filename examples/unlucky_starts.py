"""Show why the accuracy of Nielsen's 784-100-10 network with the quadratic cost depends on the seed.

An output that saturates at 0 gets almost no gradient from BP1, because σ'(z) is almost 0, so its digit is not learned.
"""

import numpy as np
from mnist import create_parser, parse_positive_integer
from nielsen import EXPERIMENTS, create_network, train_network


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--seeds", type=parse_positive_integer, default=20, help="number of runs")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--figure", choices=EXPERIMENTS, default="quadratic-100", help="the experiment to run")
    arguments = parser.parse_args()
    experiment, (images, labels) = EXPERIMENTS[arguments.figure], arguments.mnist.test
    accuracies = []
    print("seed  best epoch   on the other digits  saturated outputs (mean activation on their own digit)")
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
        net = create_network(experiment, seed)
        accuracies.append(max(train_network(net, experiment, arguments.mnist)))
        outputs = net.predict(images)
        true_class_activations = {digit: outputs[labels == digit, digit].mean() for digit in np.unique(labels)}
        saturated_digits = [digit for digit, activation in true_class_activations.items() if activation < 0.1]
        is_unaffected = ~np.isin(labels, saturated_digits)
        unaffected_accuracy = (
            100 * np.sum((outputs.argmax(axis=1) == labels) & is_unaffected) / max(is_unaffected.sum(), 1)
        )
        details = ", ".join(f"{digit} ({true_class_activations[digit]:.0e})" for digit in saturated_digits)
        print(f"{seed:4} {accuracies[-1]:11.2f} {unaffected_accuracy:21.2f}  {details or 'none'}")
    minimum, median, maximum = np.percentile(accuracies, [0, 50, 100])
    published = experiment.published_accuracy
    print(f"Published {published:.2f}. Measured from {minimum:.2f} to {maximum:.2f}, with a median of {median:.2f}.")


if __name__ == "__main__":
    main()
