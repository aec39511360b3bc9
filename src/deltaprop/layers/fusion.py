"""Fuse the forward pass: element-wise layers and residual additions run in the kernel of the layer before them."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

from deltaprop.backends.ops import Matrix
from deltaprop.formulas.math import Formula, Math, Value
from deltaprop.layers.base import Context, Layer, SavedState


class Stage(NamedTuple):
    """One part of an epilogue: y = formula(xp, x, *operands), where x is the previous stage's result."""

    formula: Formula
    operands: tuple[Matrix, ...] = ()


type Epilogue = Sequence[Stage]

type FusedResult = tuple[Sequence[Matrix], SavedState]
"""A layer's outputs followed by the result of each stage, and the layer's saved state."""


class FusedLayer(Layer):
    """A layer whose last operation accepts an epilogue."""

    @abstractmethod
    def forward_fused(self, context: Context, inputs: Matrix, epilogue: Epilogue) -> FusedResult:
        """Run the forward pass, then `epilogue` on its outputs."""

    def forward(self, context: Context, inputs: Matrix) -> tuple[Matrix, SavedState]:
        (outputs,), saved = self.forward_fused(context, inputs, ())
        return outputs, saved


def run_forward(layer: Layer, context: Context, inputs: Matrix, epilogue: Epilogue) -> FusedResult:
    """As `forward_fused`, for any layer. After one that defines its own `forward`, the epilogue is a separate map."""
    if isinstance(layer, FusedLayer) and type(layer).forward is FusedLayer.forward:
        return layer.forward_fused(context, inputs, epilogue)
    outputs, saved = layer.forward(context, inputs)
    results = run_operation(context.ops.map, lambda xp, x: (x,), [outputs], epilogue)[1:] if epilogue else ()
    return (outputs, *results), saved


def run_operation(
    operation: Callable[..., tuple[Matrix, ...]], formula: Formula, operands: Sequence[Matrix], epilogue: Epilogue
) -> tuple[Matrix, ...]:
    """Return the results of `operation(formula, *operands)`, then of each stage of `epilogue` on the last of them."""
    stage_operands = [operand for stage in epilogue for operand in stage.operands]

    def apply_stages(xp: Math, *values: Value) -> tuple[Value, ...]:
        split = len(values) - len(stage_operands)
        results, remaining = list(formula(xp, *values[:split])), iter(values[split:])
        for stage in epilogue:
            results.append(stage.formula(xp, results[-1], *islice(remaining, len(stage.operands))))
        return tuple(results)

    return operation(apply_stages, *operands, *stage_operands)
