"""`deltaprop demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option, echo

import deltaprop as dp
from deltaprop.cli.options import Device, Jobs, check_output
from deltaprop.files.atomic import open_atomic
from deltaprop.workflows.options import drop_unset


def demo(
    out: Annotated[Path, Option(metavar="FILE", help="The output image.")] = Path("demo.png"),
    device: Device = None,
    jobs: Jobs = None,
) -> None:
    """Check the gradient, train on handwritten digits, and plot the result.

    The digits are bundled with scikit-learn, so nothing is downloaded.
    """
    from matplotlib.figure import Figure
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    from deltaprop import plots

    check_output(out)
    images, digits = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images, digits, test_size=0.25, stratify=digits, random_state=0)
    net = dp.Network([64, 36, 10], input_scale=16, seed=0, **drop_unset(device=device, n_jobs=jobs))
    echo(f"A {'-'.join(map(str, net.sizes))} network, and {len(x):,} handwritten digits of 8 x 8 pixels.")

    check = dp.check_gradients(net, x[:32], y[:32])
    if not check.passed:
        raise ValueError(f"Backpropagation differs from finite differences by {check.max_error:.1e}. This is a bug.")
    echo(f"Gradient check passed: backpropagation matches finite differences to {check.max_error:.1e}.")

    history = net.fit(
        x, y, optimizer=dp.Adam(3e-3), batch_size=32, epochs=60, weight_decay=1e-3, validation=(x_test, y_test)
    )
    echo(f"Trained for {len(history.cost)} epochs: the cost fell from {history.cost[0]:.3f} to {history.cost[-1]:.3f}.")
    echo(f"Held-out accuracy: {history.validation_accuracy[-1]:.2%} of {len(x_test)} digits.")

    figure = Figure(figsize=(13, 4.4), dpi=120, layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    plots.learning_curves(history, ax=left)
    plots.weight_tiles(net.weights[0], ax=middle)
    plots.confusion_matrix(y_test, net.predict(x_test).argmax(axis=1), ax=right)
    with open_atomic(out) as file:
        figure.savefig(file, format=out.suffix.removeprefix(".") or "png")
    echo(f"Saved the figure as {out}.")
