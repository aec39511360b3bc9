"""Validate the arguments of `Network` that are not data."""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from deltaprop.backends.ops import Array, Region, allocate_aligned_zeros
from deltaprop.formulas.activations import ACTIVATIONS, Activation, Sigmoid, Softmax
from deltaprop.formulas.costs import COSTS, Cost
from deltaprop.formulas.naming import get_formula_name, resolve_formula
from deltaprop.layers import Dense, Layer
from deltaprop.layers.architecture import Architecture
from deltaprop.layers.containers import validate_layers
from deltaprop.training.samples import to_real_array
from deltaprop.validation import validate_integer

_MAX_UNITS = 1 << 24  # Class indices pass through float32.


def create_architecture(
    sizes: Iterable[int],
    activation: str | Activation | Sequence[str | Activation],
    output: str | Activation,
    cost: str | Cost | None,
    dtype: DTypeLike,
    scales_input: bool,
) -> Architecture:
    units = tuple(validate_integer("Each of sizes", size, 1) for size in sizes) if isinstance(sizes, Iterable) else ()
    if len(units) < 2 or max(units) > _MAX_UNITS:
        raise ValueError(f"sizes must list the inputs and at least one layer, each up to {_MAX_UNITS}, not {sizes!r}.")
    is_named = all(isinstance(name, str) for name in (activation, output, "" if cost is None else cost, dtype))
    create_mlp: Callable[..., Architecture] = _create_named_mlp if is_named else _create_mlp
    return create_mlp(units, activation, output, cost, dtype, scales_input)


def _create_mlp(
    units: tuple[int, ...], activation: Any, output: Any, cost: Any, dtype: Any, scales_input: bool
) -> Architecture:
    choices = activation if isinstance(activation, list | tuple) else [activation]
    hidden: list[Any] = [resolve_formula("activation", choice, Activation, ACTIVATIONS) for choice in choices]
    if choices is not activation:
        hidden *= len(units) - 2
    if len(hidden) != len(units) - 2:
        raise ValueError(f"activation has {len(hidden)} entries for {len(units) - 2} hidden layers.")
    last = resolve_formula("output", output, Activation, ACTIVATIONS)
    return create_layered_architecture([*map(Dense, units[1:], (*hidden, last))], units[0], cost, dtype, scales_input)


_create_named_mlp = lru_cache(maxsize=64)(_create_mlp)  # Building the layers takes as long as a small fit.


def create_layered_architecture(
    layers: Sequence[Layer], input_size: int, cost: str | Cost | None, dtype: DTypeLike, scales_input: bool
) -> Architecture:
    input_size = validate_integer("input_size", input_size, 1)
    last = getattr(validate_layers(layers)[-1], "activation", None)  # `Architecture` requires a `Dense` there.
    if cost is None:
        cost = "cross_entropy" if isinstance(last, Sigmoid | Softmax) else "quadratic"
    # Programs are compiled from this object, so a later change to the caller's own must not reach them.
    objective = copy.copy(resolve_formula("cost", cost, Cost, COSTS))
    if isinstance(layers[-1], Dense) and not objective.supports_output(layers[-1].activation):
        cost_name, output_name = get_formula_name(objective), get_formula_name(layers[-1].activation)
        supported = ", ".join(name for name, sigma in ACTIVATIONS.items() if objective.supports_output(sigma))
        raise ValueError(f"The {cost_name} cost is undefined on the range of {output_name}. It supports: {supported}.")
    net = Architecture(input_size, layers, objective, _validate_dtype(dtype), scales_input)
    if max(net.sizes) > _MAX_UNITS:
        raise ValueError(f"input_size and each layer's units must be at most {_MAX_UNITS}, not {max(net.sizes)}.")
    return net


def _validate_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    for allowed in map(np.dtype, ("float32", "float64")):
        if dtype in (allowed.name, allowed.type) or (isinstance(dtype, np.dtype) and dtype == allowed):
            return allowed
    raise ValueError(f"dtype must be 'float32' or 'float64', not {dtype!r}.")


def create_input_scaling(shift: ArrayLike | None, scale: ArrayLike | None, net: Architecture) -> dict[str, Array]:
    """Return read-only vectors, or none if both arguments are None. All but "input_slope" are float64."""
    if shift is None and scale is None:
        return {}
    vectors, input_size = {}, net.sizes[0]
    for name, value, default in (("input_shift", shift, 0), ("input_scale", scale, 1)):
        numbers = to_real_array(name, default if value is None else value)
        if numbers.shape not in ((), (input_size,)) or not np.isfinite(numbers).all():
            raise ValueError(f"{name} must be one finite number, or {input_size} of them.")
        vectors[name] = np.full(input_size, numbers, np.float64)
    if (abs(vectors["input_scale"]) < np.finfo(np.float64).tiny).any():
        raise ValueError("input_scale must not contain 0.")
    vectors["input_factor"] = 1 / vectors["input_scale"]
    vectors["input_slope"] = allocate_aligned_zeros(Region.create_padded(0, 1, input_size, net.dtype).end, net.dtype)
    with np.errstate(over="ignore"):
        vectors["input_slope"][:input_size] = vectors["input_factor"]
    for vector in vectors.values():
        vector.flags.writeable = False
    return vectors


def validate_class_names(classes: Iterable[Any] | None, output_size: int) -> tuple[str | float, ...] | None:
    if classes is None:
        return None
    names = tuple(name.item() if isinstance(name, np.generic) else name for name in classes)
    class_count = max(output_size, 2)
    has_valid_types = all(isinstance(name, str | int | float) for name in names)
    if not has_valid_types or not len(names) == len(set(names)) == class_count:
        raise ValueError(f"classes must be {class_count} different strings or numbers.")
    return names
