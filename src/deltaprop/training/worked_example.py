"""One sample's forward and backward pass, written out as arithmetic with one line per number."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from deltaprop.backends.numpy import NumpyMath
from deltaprop.backends.ops import Array
from deltaprop.display import DisplayTable, Printable
from deltaprop.formulas.activations import Sigmoid, Softmax, Tanh
from deltaprop.formulas.composite_costs import list_cost_chain
from deltaprop.formulas.costs import CrossEntropy, Quadratic
from deltaprop.formulas.naming import get_formula_name
from deltaprop.layers.architecture import Architecture
from deltaprop.layers.loss import is_elementwise
from deltaprop.training.missing_targets import decode_missing_targets


class WorkedLine(NamedTuple):
    equation: str  # "Forward", "Cost", or "BP1" to "BP4".
    quantity: str  # An attribute of `Backprop` with its indices, such as "z[0][0, 1]".
    working: str
    result: float


@dataclass(frozen=True, repr=False)
class WorkedExample(Printable):
    """The table of docs/backpropagation.md. Each line's `result` has full precision, and its `working` is rounded."""

    lines: tuple[WorkedLine, ...]

    def table(self) -> DisplayTable:
        rows = [(*line[:3], _format_number(line.result, keep_zeros=True)) for line in self.lines]
        return DisplayTable("Backpropagation on 1 row", WorkedLine._fields, rows)


@dataclass
class WorkedExampleBuilder:
    """`x` is the first layer's input, `y` a target row or class index, and `arrays` the lists of `Backprop`."""

    net: Architecture
    parameters: Mapping[str, Array]
    x: Array
    y: Array
    weight_decay: float
    cost: float
    arrays: Mapping[str, Sequence[Array]]

    def build(self) -> WorkedExample:
        indices = range(len(self.net.dense_layers))
        lines = [line for l in indices for line in self._write_forward(l)]
        lines += [WorkedLine("Cost", "cost", self._write_cost(), self.cost), *self._write_bp1(indices[-1])]
        lines += [line for l in reversed(indices[:-1]) for line in self._write_bp2(l)]
        lines += [line for write in (self._write_bp3, self._write_bp4) for l in reversed(indices) for line in write(l)]
        return WorkedExample(tuple(lines))

    def _write_forward(self, l: int) -> Iterator[WorkedLine]:
        layer, z = self.net.dense_layers[l], self._get_row("z", l)
        sums = [_format_dot(row, self._get_inputs(l)) for row in layer.weights.view(self.parameters)]
        if layer.bias:
            sums = list(
                map(_join_terms, zip(sums, map(_format_number, layer.biases.view(self.parameters)), strict=True))
            )
        yield from self._create_lines("Forward", "z", l, sums)
        name = self._get_activation_name(l)
        if is_elementwise(layer.activation):
            yield from self._create_lines("Forward", "a", l, (f"{name}({_format_number(value)})" for value in z))
        else:
            yield from self._create_lines("Forward", "a", l, (f"{name}({_format_list(z)})[{j}]" for j in range(len(z))))

    def _write_cost(self) -> str:
        a, y, cost, sigma = self._get_row("a", -1), self._targets, self.net.cost, self.net.activations[-1]
        if type(cost) is Quadratic:
            terms = [f"0.5 * ({difference})**2" for difference in self._write_residuals()]
        elif cost == CrossEntropy():
            pairs = [(y_j, _format_number(a_j)) for a_j, y_j in zip(a, y, strict=True)]
            pairs += [] if isinstance(sigma, Softmax) else [(1 - y_j, f"1 - {text}") for y_j, text in pairs]
            terms = [f"{_format_number(-factor)} * ln({text})" for factor, text in pairs if factor]
        else:
            name = " ".join(type(part).__name__ for part in list_cost_chain(cost))
            terms = [f"{name}(a={_format_list(a)}, y={_format_list(y)})"]
        if self.weight_decay:
            squared_norm = sum(np.square(p.view(self.parameters)).sum() for p in self.net.decayed_parameters)
            terms.append(f"0.5 * {_format_product(self.weight_decay, squared_norm)}")
        return _join_terms(terms)

    def _write_bp1(self, l: int) -> Iterator[WorkedLine]:
        a, gradient = self._get_row("a", l), self._get_row("grad_output", 0)
        if self._is_delta_residual():
            yield from self._create_lines("BP1", "delta", l, self._write_residuals())
            return
        is_quadratic = type(self.net.cost) is Quadratic
        workings = self._write_residuals() if is_quadratic else [f"dC/da at a = {_format_number(a_j)}" for a_j in a]
        for j, working in enumerate(workings):
            yield WorkedLine("BP1", f"grad_output[0, {j}]", working, float(gradient[j]))
        yield from self._write_delta("BP1", l, gradient)

    def _write_bp2(self, l: int) -> Iterator[WorkedLine]:
        columns = self.net.dense_layers[l + 1].weights.view(self.parameters).T
        sums = (_format_dot(column, self._get_row("delta", l + 1)) for column in columns)
        yield from self._create_lines("BP2", "weighted_delta", l, sums)
        yield from self._write_delta("BP2", l, self._get_row("weighted_delta", l))

    def _write_delta(self, equation: str, l: int, gradient: Array) -> Iterator[WorkedLine]:
        """Write δ from `gradient`, which is ∂C/∂a."""
        sigma, name, a = self.net.activations[l], self._get_activation_name(l), self._get_row("a", l)
        if is_elementwise(sigma):
            template = {Sigmoid: "{a} * (1 - {a})", Tanh: "1 - ({a})**2"}.get(type(sigma), "{name}'({z})")
            values = zip(map(_format_number, self._get_row("z", l)), map(_format_number, a), strict=True)
            slopes = (template.format(name=name, z=z_j, a=a_j) for z_j, a_j in values)
            yield from self._create_lines(equation, "sigma_prime", l, slopes)
            workings = list(map(_format_product, gradient, self._get_row("sigma_prime", l)))
        elif type(sigma) is Softmax:
            mean = _format_dot(gradient, a)
            workings = [f"{_format_number(a[j])} * ({_format_number(g)} - ({mean}))" for j, g in enumerate(gradient)]
        else:
            workings = [f"{name}.backward({_format_list(gradient)})[{j}]" for j in range(len(a))]
        yield from self._create_lines(equation, "delta", l, workings)

    def _write_bp3(self, l: int) -> Iterator[WorkedLine]:
        layer = self.net.dense_layers[l]
        if layer.bias and layer.biases.spec.trainable:
            for j, (delta, result) in enumerate(
                zip(self._get_row("delta", l), self.arrays["grad_biases"][l], strict=True)
            ):
                yield WorkedLine("BP3", f"grad_biases[{l}][{j}]", _format_number(delta), float(result))

    def _write_bp4(self, l: int) -> Iterator[WorkedLine]:
        weights, inputs, delta = self.net.dense_layers[l].weights, self._get_inputs(l), self._get_row("delta", l)
        for (j, k), weight in np.ndenumerate(weights.view(self.parameters)) if weights.spec.trainable else ():
            terms = [_format_product(inputs.item(k), delta.item(j))]
            terms += [_format_product(self.weight_decay, weight)] if self.weight_decay else []
            result = float(self.arrays["grad_weights"][l][j, k])
            yield WorkedLine("BP4", f"grad_weights[{l}][{j}, {k}]", _join_terms(terms), result)

    def _write_residuals(self) -> list[str]:
        pairs = zip(self._get_row("a", -1), self._targets, strict=True)
        return [f"{_format_number(a)} - {_format_number(y)}".replace("- -", "+ ") for a, y in pairs]

    def _is_delta_residual(self) -> bool:
        """Return whether the cost cancels the output's σ', so that BP1 is δ = a - y."""
        z, y = self.arrays["z"][-1], self._targets
        with np.errstate(all="ignore"):
            is_fused = self.net.cost.compute_from_logits(NumpyMath(), self.net.activations[-1], z, y[None]) is not None
        return is_fused and np.allclose(self._get_row("delta", -1), self._get_row("a", -1) - y, atol=1e-6)

    def _create_lines(self, equation: str, name: str, l: int, workings: Iterable[str]) -> Iterator[WorkedLine]:
        for j, (working, result) in enumerate(zip(workings, self._get_row(name, l), strict=True)):
            yield WorkedLine(equation, f"{name}[{l}][0, {j}]", working, float(result))

    @cached_property
    def _targets(self) -> Array:
        size = self.net.loss.target_size
        return decode_missing_targets((self.y if len(self.y) == size else self.y == np.arange(size)).astype(np.float64))

    def _get_row(self, name: str, l: int) -> Array:
        return np.asarray(self.arrays[name][l][0])

    def _get_inputs(self, l: int) -> Array:
        return self._get_row("a", l - 1) if l else self.x

    def _get_activation_name(self, l: int) -> str:
        return get_formula_name(self.net.activations[l]).partition("#")[0].partition("{")[0]


def _format_number(value: float, keep_zeros: bool = False) -> str:
    """Round to four decimals, or to four significant digits if that would hide a small value."""
    if value and not 1e-3 <= abs(float(value)) < 1e6:
        return f"{float(value):.3e}"
    text = f"{float(value):z.4f}"
    return text if keep_zeros else text.rstrip("0").rstrip(".")


def _format_list(values: Iterable[float]) -> str:
    return f"[{', '.join(map(_format_number, values))}]"


def _format_product(first: float, second: float) -> str:
    return f"{_format_number(first)} * {_format_number(second)}"


def _format_dot(first: Array, second: Array) -> str:
    return _join_terms(map(_format_product, first, second))


def _join_terms(terms: Iterable[str]) -> str:
    return " + ".join(terms).replace("+ -", "- ")
