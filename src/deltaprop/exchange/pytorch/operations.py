"""PyTorch's operations on symbolic tensors. A method has the name and the parameters of PyTorch's function."""

# ruff: noqa: A002, A006

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from deltaprop import layers
from deltaprop.exchange.pytorch import steps
from deltaprop.exchange.pytorch.inputs import EmbeddingTable, InputColumn, unify_inputs
from deltaprop.exchange.pytorch.steps import LayerStep
from deltaprop.exchange.pytorch.symbols import ShapeError, SymbolicTensor, SymbolTable, create_symbol, preserves_rows
from deltaprop.formulas import activations
from deltaprop.formulas.activations import ACTIVATIONS, Activation

_SOFTPLUS_THRESHOLD = 20  # Above its threshold, PyTorch's softplus is the identity. At 20, the error is 2e-9.


def _create_activation_method(activation: Activation) -> Callable[["Operations", SymbolicTensor], SymbolicTensor]:
    return lambda self, input: self._activate(input, activation)


class Operations:
    """Each public method is a supported operation."""

    def __init__(self, symbols: SymbolTable, dtype: Any) -> None:
        self._symbols, self._dtype = symbols, dtype

    relu, selu, silu, mish, sigmoid, tanh, exp = (
        _create_activation_method(ACTIVATIONS[name])
        for name in ("relu", "selu", "silu", "mish", "sigmoid", "tanh", "exp")
    )
    sin = _create_activation_method(activations.Sine(1.0))

    def cos(self, input: SymbolicTensor) -> SymbolicTensor:
        return self._activate(self._scale(input, offset=math.pi / 2), activations.Sine(1.0))

    def pow(self, input: SymbolicTensor, exponent: float) -> SymbolicTensor:
        if not isinstance(exponent, int | float):
            raise ValueError("the exponent must be a number")
        return self._symbols.append_step(input, steps.PowerStep(exponent))

    def square(self, input: SymbolicTensor) -> SymbolicTensor:
        return self.pow(input, 2)

    def sqrt(self, input: SymbolicTensor) -> SymbolicTensor:
        return self.pow(input, 0.5)

    def rsqrt(self, input: SymbolicTensor) -> SymbolicTensor:
        return self.pow(input, -0.5)

    def mean(self, input: SymbolicTensor, dim: int = 0, keepdim: bool = False) -> SymbolicTensor:
        return self._symbols.append_step(_validate_dimension(input, dim), steps.MeanStep(), (1,) * keepdim)

    def detach(self, input: SymbolicTensor) -> SymbolicTensor:
        if input.chain or any(column.table for column in self._symbols.list_input_columns(input)):
            raise ValueError("only the inputs can be detached, because gradients reach every layer")
        return input

    def requires_grad(self, input: SymbolicTensor, requires_grad: bool = True) -> SymbolicTensor:
        return input

    def leaky_relu(self, input: SymbolicTensor, negative_slope: float = 0.01) -> SymbolicTensor:
        return self._activate(input, activations.LeakyReLU(negative_slope))

    def elu(self, input: SymbolicTensor, alpha: float = 1.0) -> SymbolicTensor:
        return self._activate(input, activations.ELU(alpha))

    def gelu(self, input: SymbolicTensor, approximate: str = "none") -> SymbolicTensor:
        return self._activate(input, ACTIVATIONS["tanh_gelu" if approximate == "tanh" else "gelu"])

    def softplus(
        self, input: SymbolicTensor, beta: float = 1.0, threshold: float = _SOFTPLUS_THRESHOLD
    ) -> SymbolicTensor:
        if beta != 1 or threshold < _SOFTPLUS_THRESHOLD:
            raise ValueError(f"expected beta=1 and threshold >= {_SOFTPLUS_THRESHOLD}, not {beta=} and {threshold=}")
        return self._activate(input, activations.Softplus())

    def softmax(
        self, input: SymbolicTensor, dim: int | None = None, _stacklevel: int = 0, dtype: Any = None
    ) -> SymbolicTensor:
        _validate_defaults(dtype=(dtype, None))
        return self._activate(_validate_dimension(input, dim), activations.Softmax())

    def log_softmax(
        self, input: SymbolicTensor, dim: int | None = None, _stacklevel: int = 0, dtype: Any = None
    ) -> SymbolicTensor:
        _validate_defaults(dtype=(dtype, None))
        return self._symbols.append_step(_validate_dimension(input, dim), steps.LogSoftmaxStep())

    def glu(self, input: SymbolicTensor, dim: int = -1) -> SymbolicTensor:
        left, right = (replace(input, elements=half) for half in _validate_dimension(input, dim).elements.chunk(2, 1))
        return self.mul(left, self._activate(right, activations.Sigmoid()))

    def dropout(self, input: SymbolicTensor, p: float = 0.5, training: bool = True) -> SymbolicTensor:
        return self._symbols.append_step(input, LayerStep(layers.Dropout(p))) if training and p else input

    def linear(self, input: SymbolicTensor, weight: Any, bias: Any = None) -> SymbolicTensor:
        step = steps.create_dense_step(**self._claim_weights(weights=weight, biases=bias))
        self._symbols.validate_shape(input, weight.shape[1:])
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError(f"expected a bias of shape ({len(weight)},), not {tuple(bias.shape)}")
        return self._symbols.append_step(input, step, (len(weight),))

    def matmul(self, input: SymbolicTensor, other: Any) -> SymbolicTensor:
        return self.linear(input, other.t() if torch.is_tensor(other) else other)

    def layer_norm(
        self, input: SymbolicTensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> SymbolicTensor:
        self._symbols.validate_shape(input, normalized_shape)
        gains = torch.ones(input.shape) if weight is None and bias is not None else weight
        layer = layers.LayerNorm(eps, affine=False) if gains is None else layers.LayerNorm(eps, bias=bias is not None)
        return self._symbols.append_step(input, LayerStep(layer, self._claim_weights(gains=gains, shifts=bias)))

    def rms_norm(
        self, input: SymbolicTensor, normalized_shape: Any, weight: Any = None, eps: float | None = None
    ) -> SymbolicTensor:
        self._symbols.validate_shape(input, normalized_shape)
        layer = layers.RMSNorm(torch.finfo(self._dtype).eps if eps is None else eps, affine=weight is not None)
        return self._symbols.append_step(input, LayerStep(layer, self._claim_weights(gains=weight)))

    def batch_norm(
        self, input: SymbolicTensor, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
        training: bool = False, momentum: float | None = 0.1, eps: float = 1e-5,
    ) -> SymbolicTensor:  # fmt: skip
        if running_mean is None or momentum is None:
            raise ValueError("track_running_stats=False and momentum=None are not supported")
        self._symbols.validate_shape(input, running_mean.shape)
        statistics = self._claim_weights(running_means=running_mean, running_variances=running_var)
        weights = {key: statistic._replace(is_frozen=not training) for key, statistic in statistics.items()}
        if affine := weight is not None or bias is not None:
            gains = torch.ones(input.shape) if weight is None else weight
            weights |= self._claim_weights(gains=gains, shifts=torch.zeros(input.shape) if bias is None else bias)
        return self._symbols.append_step(input, LayerStep(layers.BatchNorm(eps, momentum, affine), weights))

    def embedding(
        self, input: SymbolicTensor, weight: Any, padding_idx: int | None = None, max_norm: float | None = None,
        norm_type: float = 2.0, scale_grad_by_freq: bool = False, sparse: bool = False,
    ) -> SymbolicTensor:  # fmt: skip
        """Columns that index one table at distinct offsets get a table each, which ends at the next offset."""
        _validate_defaults(max_norm=(max_norm, None), scale_grad_by_freq=(scale_grad_by_freq, False))
        columns, rows = self._symbols.list_input_columns(input), self._symbols.claim_weight(weight)
        offsets, sources = [-column.shift for column in columns], {column.source for column in columns}
        is_computed = any(c.table or c.scale != 1 or c.shift % 1 or -c.shift >= len(weight) for c in columns)
        if not columns or is_computed or min(offsets) != 0:
            raise ValueError("its indices must be a column of the inputs, not computed values")
        if len(set(offsets)) < len(columns):
            message = f"{len(columns)} columns use one table, and shared weights are not supported"
            raise ShapeError(message, sources, None)
        padding_row = None if padding_idx is None else padding_idx % len(weight)
        if padding_row is not None and weight[padding_row].any():
            raise ValueError(f"the row of {padding_idx=} must be zero")
        if not input.is_integer:
            self._symbols.integer_sources |= sources
        components = []
        for column, start in zip(columns, map(int, offsets), strict=True):
            indices = range(start, int(min(stop for stop in (*offsets, len(weight)) if stop > start)))
            padding_index = padding_row - start if padding_row is not None and padding_row in indices else None
            table = EmbeddingTable(rows._replace(values=rows.values[start : indices.stop]), padding_index)
            components += [InputColumn(column.source, table=table, component=i) for i in range(weight.shape[1])]
        return self._symbols.create_input_symbol(components, (*input.shape, weight.shape[1]))

    def add(self, input: Any, other: Any) -> SymbolicTensor:
        x, other = (input, other) if isinstance(input, SymbolicTensor) else (other, input)
        if isinstance(other, SymbolicTensor):
            return self._combine(steps.add_chains, x, other)
        if x.is_integer:
            return self._scale(x, offset=other)
        *prefix, last = self._symbols.get_chain(x)
        is_bias = torch.is_tensor(other) and other.shape == x.shape and len(x.shape) == 1
        if is_bias and isinstance(last, LayerStep) and steps.is_linear(last) and not last.layer.bias:  # x @ w + b
            biases = self._symbols.claim_weight(other)
            return create_symbol((*prefix, steps.create_dense_step(last.weights["weights"], biases)), x.shape)
        return self._scale(x, offset=other)

    def sub(self, input: Any, other: Any) -> SymbolicTensor:
        if isinstance(input, SymbolicTensor) and isinstance(other, SymbolicTensor):
            return self.add(input, self.neg(other))
        return (
            self.add(self.neg(other), input) if isinstance(other, SymbolicTensor) else self._scale(input, offset=-other)
        )

    def mul(self, input: Any, other: Any) -> SymbolicTensor:
        x, other = (input, other) if isinstance(input, SymbolicTensor) else (other, input)
        if other is x:
            return self.square(x)
        if isinstance(other, SymbolicTensor):
            return self._combine(steps.multiply_chains, x, other)
        *prefix, last = self._symbols.get_chain(x)
        is_gain = isinstance(other, torch.nn.Parameter) and other.shape == x.shape
        if is_gain and isinstance(last, LayerStep) and type(last.layer) is layers.RMSNorm and not last.layer.affine:
            step = LayerStep(replace(last.layer, affine=True), self._claim_weights(gains=other))
            return create_symbol((*prefix, step), x.shape)
        return self._scale(x, other)

    def div(self, input: SymbolicTensor, other: Any) -> SymbolicTensor:
        if isinstance(other, SymbolicTensor):
            if other.chain[-1:] != (steps.PowerStep(0.5),):
                raise ValueError("the divisor must be a constant")
            return self.mul(input, replace(other, chain=(*other.chain[:-1], steps.PowerStep(-0.5))))
        return self._scale(input, divisor=other)

    def neg(self, input: SymbolicTensor) -> SymbolicTensor:
        return self._scale(input, -1)

    truediv, mm = div, matmul

    def _activate(self, x: SymbolicTensor, activation: Activation) -> SymbolicTensor:
        return self._symbols.append_step(x, LayerStep(layers.ActivationLayer(activation)))

    def _claim_weights(self, **tensors: Any) -> dict[str, steps.Weight]:
        return {key: self._symbols.claim_weight(tensor) for key, tensor in tensors.items() if tensor is not None}

    def _combine(
        self, combine_chains: Callable[..., steps.Chain], left: SymbolicTensor, right: SymbolicTensor
    ) -> SymbolicTensor:
        chain = combine_chains(*unify_inputs([self._symbols.get_chain(left), self._symbols.get_chain(right)]))
        is_broadcast = type(getattr(chain[-1], "layer", None)) is layers.RMSNorm and (1,) in (left.shape, right.shape)
        if left.shape != right.shape and not is_broadcast:
            raise ValueError(f"its operands have rows of shapes {left.shape} and {right.shape}, which must be equal")
        return create_symbol(chain, max(left.shape, right.shape))

    def _scale(self, x: SymbolicTensor, factor: Any = 1, divisor: Any = 1, offset: Any = 0) -> SymbolicTensor:
        """Return x · factor / divisor + offset. Before the first layer, this is the network's input scaling."""
        shapes = (getattr(value, "shape", ()) for value in (factor, divisor, offset))
        x = replace(x, elements=x.elements.broadcast_to(torch.broadcast_shapes(x.elements.shape, *shapes)))
        if not preserves_rows(x.elements):
            raise ValueError("its constant operand changes the batch dimension")
        factors, divisors, offsets = (_broadcast_constant(value, x) for value in (factor, divisor, offset))
        if not divisors.all():
            raise ValueError("the divisor contains a zero")
        if np.array_equal(factors, divisors) and not offsets.any():  # As in sum([x, f(x)]), which starts from 0.
            return replace(x)
        columns = self._symbols.list_input_columns(x)
        is_integer_offset = not (offsets % 1).any() and np.array_equal(factors, divisors)
        if (
            not columns
            or (x.is_integer and not is_integer_offset)
            or not factors.all()
            or any(column.table for column in columns)
        ):
            return self._symbols.append_step(x, steps.ScaleStep(factors / divisors, offsets))
        scales = np.array([column.scale for column in columns]) * divisors / factors
        scaled = [
            column._replace(shift=column.shift - offset * scale, scale=scale)
            for column, offset, scale in zip(columns, offsets.tolist(), scales.tolist(), strict=True)
        ]
        return replace(self._symbols.create_input_symbol(scaled, x.shape), is_integer=x.is_integer)


def _broadcast_constant(value: Any, x: SymbolicTensor) -> Any:
    """Return a float64 vector with an element for each column of `x`."""
    if getattr(value, "requires_grad", False):
        raise ValueError("an operand is a trainable parameter that is not the weight or bias of a layer")
    constant = torch.as_tensor(value, dtype=torch.float64).broadcast_to(1, *x.shape)
    return constant.reshape(math.prod(x.shape)).numpy()


def _validate_dimension(x: SymbolicTensor, dim: int | None) -> SymbolicTensor:
    if len(x.shape) != 1 or dim not in (None, 1, -1):
        raise ValueError(f"expected dim=1 of a matrix, not {dim=} of a tensor with rows of shape {x.shape}")
    return x


def _validate_defaults(**arguments: tuple[Any, Any]) -> None:
    """Raise `ValueError` unless the items of each (value, default) pair are equal."""
    for name, (value, default) in arguments.items():
        if value != default:
            raise ValueError(f"{name}={value} is not supported")
