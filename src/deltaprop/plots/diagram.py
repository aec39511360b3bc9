"""A diagram of a small network, annotated with one sample's activations and errors."""

from itertools import pairwise

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from deltaprop.analysis.validation import validate_network, validate_targets
from deltaprop.backends.ops import Array
from deltaprop.plots.axes import DIVERGING_COLORMAP, fit_font_size, get_or_create_axes, get_sign_color
from deltaprop.training.network import Network
from deltaprop.training.results import validate_chain
from deltaprop.training.samples import to_real_array

_MAX_UNITS, _MAX_LAYERS = 12, 7
_MAX_LABELED_WEIGHTS = 6


def network_diagram(
    net: Network,
    x: ArrayLike,
    y: ArrayLike,
    *,
    show_biases: bool = False,
    show_z: bool = False,
    show_gradients: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Draw each neuron's activation a and error δ for one sample.

    A neuron's color shows its δ, and an edge's color and width show its weight.

    Args:
        net: A chain of at most 7 dense layers, each with at most 12 inputs and units.
        x: The inputs of one sample.
        y: Its class index or target values.
        show_biases: Whether each neuron also shows its bias b.
        show_z: Whether each neuron also shows its weighted input z.
        show_gradients: Whether the edges show ∂C/∂w instead of w. A bias's gradient is its neuron's δ.
        ax: Axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        ValueError: `net` is too large or has another type of layer, `x` and `y` are not one sample, or a weight or
            error is not finite.
    """
    validate_network("net", net)
    validate_chain(net.architecture, "network_diagram")
    max_width, layer_count = max(net.sizes), len(net.weights)
    if max_width > _MAX_UNITS or layer_count > _MAX_LAYERS:
        raise ValueError(
            f"network_diagram supports at most {_MAX_LAYERS} layers and {_MAX_UNITS} inputs or units in each, "
            f"but net is {'-'.join(map(str, net.sizes))}. "
            "strongest_paths and weight_tiles draw networks of any size."
        )
    inputs, target = to_real_array("x", x), validate_targets(net, y)
    if inputs.size != net.sizes[0] or target.size not in (1, net.architecture.loss.target_size):
        raise ValueError(
            f"network_diagram takes one sample, such as x[0] and y[0], of {net.sizes[0]} inputs. "
            f"x has shape {inputs.shape} and y has shape {target.shape}."
        )
    step = net.backprop(inputs.reshape(1, -1), target.reshape(1, -1) if target.size > 1 else target.reshape(1))
    if not all(np.isfinite(array).all() for array in (*net.weights, *step.delta)):
        raise ValueError("A weight of net, or an error δ at (x, y), is NaN or infinite.")

    quantities = {"b": list(net.biases)} if show_biases else {}
    for name, arrays in (("z", step.z if show_z else []), ("a", step.a), ("δ", step.delta)):
        quantities |= {name: [array[0] for array in arrays]} if arrays else {}
    line_count, character_count = (len(quantities) + 1.2) * max_width, 17 * (layer_count + 1)
    ax = get_or_create_axes(ax, (max(5, 0.112 * character_count), max(3.2, 0.194 * line_count + 1)))
    size = fit_font_size(ax, character_count, line_count)
    heights = [(np.arange(n) - (n - 1) / 2) for n in net.sizes]
    edge_values = step.grad_weights if show_gradients else net.weights
    max_value = max(float(np.abs(values).max()) for values in edge_values) or 1
    for l, (starts, ends) in enumerate(pairwise(heights)):
        for (j, k), value in np.ndenumerate(edge_values[l]):
            label = f"{value:z.2g}" if _has_edge_labels(edge_values[l]) else ""
            _draw_edge(ax, l, starts.item(k), ends.item(j), float(value) / max_value, label, size)

    def draw_neuron(column: int, height: float, text: str, shade: float) -> None:
        box = {"boxstyle": "round,pad=0.4", "fc": colormaps[DIVERGING_COLORMAP](0.5 + 0.25 * shade), "ec": "0.3"}
        ax.text(column, height, text, ha="center", va="center", size=size, color="black", bbox=box)

    for height, text in zip(heights[0], _format_inputs(net, inputs.ravel()), strict=True):
        draw_neuron(0, height, text, 0)
    max_error = max(float(np.abs(delta).max()) for delta in step.delta) or 1
    for l in range(layer_count):
        for j, height in enumerate(heights[l + 1]):
            text = "\n".join(f"{name} = {values[l][j]:z.3g}" for name, values in quantities.items())
            draw_neuron(l + 1, height, text, float(step.delta[l][0, j]) / max_error)

    activations = (name.partition("#")[0].partition("{")[0] for name in net.architecture.formula_names[:-1])
    ax.set_xticks(range(layer_count + 1), ["input", *(f"layer {l}\n{name}" for l, name in enumerate(activations))])
    ax.set(xlim=(-0.4, layer_count + 0.4), ylim=(max_width / 2, -max_width / 2), yticks=[], frame_on=False)
    ax.tick_params(length=0, labelsize=size)
    title = f"{', '.join(list(quantities)[:-1])} and δ at a cost of {step.cost:.4g}"
    ax.set_title(title + "\nEdges show ∂C/∂w" * show_gradients)
    return ax


def _format_inputs(net: Network, x: Array) -> list[str]:
    """Return each input's label: x, and its normalized value a if the network shifts or scales inputs."""
    if net.input_shift is None or net.input_scale is None:
        return [f"x = {value:.3g}" for value in x]
    scaled = (x - net.input_shift) / net.input_scale
    return [f"x = {value:.3g}\na = {a:z.3g}" for value, a in zip(x, scaled, strict=True)]


def _has_edge_labels(weights: Array) -> bool:
    return weights.size <= _MAX_LABELED_WEIGHTS and max(weights.shape) <= 3


def _draw_edge(ax: Axes, l: int, start: float, end: float, value: float, label: str, size: float) -> None:
    """`value` is in [-1, 1], and sets the color and the width."""
    color, magnitude = get_sign_color(value), abs(value)
    ax.plot([l, l + 1], [start, end], color=color, lw=0.5 + 2.5 * magnitude, alpha=0.4 + 0.4 * magnitude)
    if label:
        position = 0.4  # Avoids the edge crossings at 1/3, 1/2 and 2/3.
        box = {"boxstyle": "round,pad=0.1", "fc": "white", "ec": "none"}
        height = float(start + position * (end - start))
        ax.text(l + position, height, label, ha="center", va="center", size=0.8 * size, c=color, bbox=box)
