"""Parallel branches that read the same inputs, and the layer that selects a branch's columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise
from operator import add
from typing import Self

from deltaprop.backends.ops import Matrix
from deltaprop.formulas.math import Formula
from deltaprop.layers.base import Context, Deferred, Gradients, Layer, Materialized, SavedState
from deltaprop.layers.columns import replace_columns, select_columns, validate_columns, validate_input_size
from deltaprop.layers.containers import Sequential, validate_layers
from deltaprop.layers.parameters import ParameterAllocator
from deltaprop.layers.pointwise import ActivationLayer


@dataclass(frozen=True)
class Parallel(Layer):
    """The base class of layers that apply each of `branches` to the same inputs."""

    branches: tuple[Layer, ...]

    def __init__(self, branches: Sequence[Layer | Sequence[Layer]]) -> None:
        if not isinstance(branches, list | tuple) or len(branches) < 2:
            raise ValueError(f"branches must be a list of at least two layers or lists of layers, not {branches!r}.")
        vars(self).update(branches=tuple(map(_create_branch, branches)))

    def build(self, input_size: int, allocator: ParameterAllocator) -> Self:
        layer, branches = super().build(input_size, allocator), []
        for index, branch in enumerate(self.branches):
            with allocator.enter_scope(f"[{index}]"):
                branches.append(branch.build(input_size, allocator))
        vars(layer)["branches"] = tuple(branches)
        return layer

    def walk(self) -> Iterator[Layer]:
        yield self
        for branch in self.branches:
            yield from branch.walk()

    @property
    def accepts_sparse_inputs(self) -> bool:
        return all(branch.accepts_sparse_inputs for branch in self.branches)

    def _run_branches(self, context: Context, inputs: Matrix) -> tuple[Sequence[Matrix], SavedState]:
        outputs, saved = zip(*(branch.forward(context, inputs) for branch in self.branches), strict=True)
        return outputs, saved

    def _backpropagate_branches(
        self, context: Context, saved: SavedState, output_gradients: Sequence[Matrix]
    ) -> tuple[Deferred, Gradients]:
        """∂C/∂x = Σ f_i.backward(∂C/∂f_i)."""
        terms, gradients = [], {}
        for branch, state, gradient in zip(self.branches, saved, output_gradients, strict=True):
            term, branch_gradients = branch.backward(context, state, Materialized(context.ops, gradient))
            terms.append(term)
            gradients.update(branch_gradients)
        return reduce(add, terms), gradients


class Concatenate(Parallel):
    """y = [f₁(x), f₂(x), ...], as in NeRF's skip connection or a network with several heads.

    Args:
        branches: At least two. Each is a layer or a list of layers, and an empty list is the identity.
    """

    def forward(self, context: Context, inputs: Matrix) -> tuple[Matrix, SavedState]:
        outputs, saved = self._run_branches(context, inputs)
        ranges = ((matrix, 0, branch.output_size) for matrix, branch in zip(outputs, self.branches, strict=True))
        return context.ops.concatenate_columns(*ranges), saved

    def backward(self, context: Context, saved: SavedState, output_gradient: Deferred) -> tuple[Deferred, Gradients]:
        """∂C/∂f_i is that branch's columns of ∂C/∂y."""
        gradient, starts = output_gradient.materialize(), accumulate((b.output_size for b in self.branches), initial=0)
        slices = [context.ops.concatenate_columns((gradient, *bounds)) for bounds in pairwise(starts)]
        return self._backpropagate_branches(context, saved, slices)

    @property
    def output_size(self) -> int:
        return sum(branch.output_size for branch in self.branches)


class Add(Parallel):
    """y = f₁(x) + f₂(x) + ..., as in a residual block with a projection shortcut.

    Args:
        branches: As for `Concatenate`. Their output sizes must be equal.
    """

    def forward(self, context: Context, inputs: Matrix) -> tuple[Matrix, SavedState]:
        outputs, saved = self._run_branches(context, inputs)
        return context.ops.map(lambda xp, *terms: reduce(add, terms), *outputs)[0], saved

    def backward(self, context: Context, saved: SavedState, output_gradient: Deferred) -> tuple[Deferred, Gradients]:
        """∂C/∂f_i = ∂C/∂y."""
        return self._backpropagate_branches(context, saved, [output_gradient.materialize()] * len(self.branches))

    @property
    def output_size(self) -> int:
        return self.branches[0].output_size

    def build(self, input_size: int, allocator: ParameterAllocator) -> Self:
        layer = super().build(input_size, allocator)
        if len(set(sizes := [branch.output_size for branch in layer.branches])) > 1:
            raise ValueError(f"{layer.qualified_name} has branches with {sizes} outputs. The sizes must be equal.")
        return layer


@dataclass(frozen=True)
class SelectColumns(Layer):
    """y = x[:, columns].

    Args:
        columns: Distinct column indices, in any order.
    """

    columns: Sequence[int]

    def forward(self, context: Context, inputs: Matrix) -> tuple[Matrix, SavedState]:
        return select_columns(context.ops, inputs, self.columns), (inputs,)

    def backward(self, context: Context, saved: SavedState, output_gradient: Deferred) -> tuple[Deferred, Gradients]:
        """∂C/∂x is ∂C/∂y in the selected columns, and 0 elsewhere."""

        def scatter_columns(formula: Formula, *operands: Matrix, out: Sequence[Matrix]) -> tuple[Matrix, ...]:
            ops, gradient = context.ops, output_gradient.materialize()
            (zeros,) = ops.map(lambda xp, x: 0 * x, *saved)
            selected = {column: (gradient, index, index + 1) for index, column in enumerate(self.columns)}
            return ops.map(formula, replace_columns(ops, zeros, self.input_size, selected), *operands, out=out)

        return Deferred(scatter_columns), {}

    def __post_init__(self) -> None:
        object.__setattr__(self, "columns", validate_columns(self.columns))

    def build(self, input_size: int, allocator: ParameterAllocator) -> Self:
        layer = super().build(input_size, allocator)
        validate_input_size(layer, self.columns)
        return layer

    @property
    def output_size(self) -> int:
        return len(self.columns)


def _create_branch(branch: Layer | Sequence[Layer]) -> Layer:
    if isinstance(branch, Layer):
        return branch
    layers = validate_layers([ActivationLayer("identity")] if branch in ([], ()) else branch)
    return layers[0] if len(layers) == 1 else Sequential(layers)
