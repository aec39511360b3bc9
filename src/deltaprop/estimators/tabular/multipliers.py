"""DeepLIFT's backward pass through one network (Shrikumar et al., 2017, with the rescale rule).

It is backpropagation with each derivative σ'(z) replaced by the secant slope (σ(z) - σ(z̄)) / (z - z̄), where z̄ belongs
to a background row. The chain rule then holds exactly for finite differences: Δoutput = Σ multiplier · Δinput.
"""

from collections.abc import Mapping, Sequence

from deltaprop.backends import HOST
from deltaprop.backends.ops import Array, Matrix, Ops, Region
from deltaprop.estimators.tabular.network import Weights
from deltaprop.formulas.math import Math, Value
from deltaprop.layers.architecture import Architecture
from deltaprop.layers.base import Context
from deltaprop.layers.containers import Sequential
from deltaprop.layers.steps import InputSpec
from deltaprop.training.engine import Engine
from deltaprop.training.samples import Samples

_MATRICES_PER_LAYER = 8  # Roughly. A block must be that much smaller to fit in the cache.
_MIN_SECANT_WIDTH = 1e-3  # Below this, the derivative is more accurate than a float32 difference quotient.


class NetworkExplainer:
    """A network with its activations on the background rows. The caller decomposes the inputs in `cross_mask`."""

    def __init__(self, engine: Engine, weights: Weights, background: Array, cross_mask: Array) -> None:
        self._engine, self._weights, self._background_count = engine, weights, len(background)
        names = _list_activation_names(engine.net)
        activations = self._compute_activations(background, names)
        self.background_logits = activations[names[-1]]
        self._tables = {f"background.{name}": self._pack_matrix(matrix) for name, matrix in activations.items()}
        self._tables["cross_mask"] = self._pack_matrix(cross_mask[None])

    def compute_logits(self, x: Array) -> Array:
        """Return the last layer's pre-activations, (rows, outputs)."""
        name = _list_activation_names(self._engine.net)[-1]
        return self._compute_activations(x, [name])[name]

    def decompose_logit(self, x: Array, direction: Array) -> Array:
        """Return (rows, background rows, inputs): the terms of the difference in `logits @ direction`.

        An input in `cross_mask` has its multiplier, which is its term for a difference of 1.
        """
        terms, count = self._engine.allocate_rows(len(x), self._background_count, x.shape[1]), self._background_count
        arrays = {**self._weights, **self._tables, "direction": self._pack_matrix(direction[None].repeat(count, 0))}
        passes = _MATRICES_PER_LAYER * count
        self._engine.run_batches(_store_terms, (count,), Samples(x), arrays, {"outputs": terms}, passes_per_row=passes)
        return terms

    def _compute_activations(self, x: Array, names: Sequence[str]) -> dict[str, Array]:
        sizes = self._engine.net.sizes
        outputs = {name: self._engine.allocate_rows(len(x), sizes[int(name[2:])]) for name in names}
        self._engine.run_batches(_store_activations, (tuple(names),), Samples(x), self._weights, outputs)
        return outputs

    def _pack_matrix(self, matrix: Array) -> Array:
        region = Region.create_padded(0, len(matrix), matrix.shape[1], self._engine.net.dtype)
        flat: Array = HOST.allocate_zeros(region.end, self._engine.net.dtype)
        region.view_matrix(flat)[...] = matrix
        return flat


def _list_activation_names(net: Architecture) -> list[str]:
    """Layer l has `net.sizes[l]` units. "a.0" is the embedded input, and the last name is that of the logits."""
    return [f"{name}.{l}" for k in range(len(net.dense_layers)) for name, l in (("a", k), ("z", k + 1))]


def _run_forward_pass(ops: Ops, net: Architecture) -> Mapping[str, Matrix]:
    context, input_layers = Context(ops), Sequential(net.root.layers[: -len(net.dense_layers)])
    activations = {"a.0": input_layers.forward(context, ops.gather("x", net.input_size))[0]}
    for l, layer in enumerate(net.dense_layers, 1):
        activations[f"a.{l}"], _ = layer.forward(context, activations[f"a.{l - 1}"])
        activations[f"z.{l}"] = context.intermediates["z", layer.index]
    return activations


def _store_activations(ops: Ops, net: Architecture, spec: InputSpec, names: Sequence[str]) -> None:
    activations = _run_forward_pass(ops, net)
    for name in names:
        ops.store(name, activations[name])


def _store_terms(ops: Ops, net: Architecture, spec: InputSpec, background_count: int) -> None:
    """Run one forward pass for each row, and one backward pass for each pair of a row and a background row."""
    activations = _run_forward_pass(ops, net)
    # A matmul with these tiles a table. They are copied, because it skips zeros only in a computed matrix.
    (identities,) = ops.map(lambda xp, entry: entry, ops.tile_identity(background_count))

    def bind_table(name: str, column_count: int) -> Matrix:
        return ops.bind_matrix(name, Region.create_padded(0, background_count, column_count, net.dtype))

    def compute_difference(name: str, l: int) -> Matrix:
        values = ops.repeat_rows(activations[f"{name}.{l}"], background_count)
        table = bind_table(f"background.{name}.{l}", net.sizes[l])
        return ops.matmul(identities, table, lambda xp, background, value: value - background, values)[0]

    (multipliers,) = ops.matmul(identities, bind_table("direction", net.sizes[-1]), lambda xp, direction: direction)
    for l in reversed(range(1, len(net.dense_layers))):
        (derivatives,) = ops.map(net.activations[l - 1].slope, activations[f"z.{l}"], activations[f"a.{l}"])
        operands = (
            compute_difference("z", l),
            compute_difference("a", l),
            ops.repeat_rows(derivatives, background_count),
        )
        (multipliers,) = ops.matmul(
            multipliers, net.dense_layers[l].weights.bind(ops).T, _apply_secant_slope, *operands
        )
    weights = net.dense_layers[0].weights.bind(ops)
    scales = net.root.layers[-len(net.dense_layers) - 1].parameters["scales"].bind(ops)
    is_cross = ops.bind_matrix("cross_mask", Region.create_padded(0, 1, net.input_size, net.dtype))
    (terms,) = ops.matmul(multipliers, weights.T, _apply_input_difference, compute_difference("a", 0), scales, is_cross)
    ops.store("outputs", terms)


def _apply_input_difference(xp: Math, multiplier: Value, difference: Value, scale: Value, is_cross: Value) -> Value:
    return multiplier * xp.where(is_cross > 0, scale, difference)


def _apply_secant_slope(xp: Math, multiplier: Value, dz: Value, da: Value, derivative: Value) -> Value:
    is_wide = xp.abs(dz) > _MIN_SECANT_WIDTH
    return multiplier * xp.where(is_wide, da / xp.where(is_wide, dz, 1), derivative)
