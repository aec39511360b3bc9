"""The initial weights and biases of a `Network`, and the collections through which users read and write them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import overload

import numpy as np
from numpy.typing import ArrayLike

from deltaprop.backends.ops import Array, allocate_aligned_zeros
from deltaprop.layers.architecture import Architecture
from deltaprop.layers.dense import Dense
from deltaprop.layers.parameters import Initializer, Normal, Parameter
from deltaprop.training.finiteness import ParameterValidator, format_parameter_name
from deltaprop.training.samples import to_real_array


def _keep_zeros(random: np.random.Generator, array: Array) -> None:
    """Arrays are allocated zeroed."""


INITIALIZERS: dict[str, Initializer | None] = {
    "fan_in": None,
    "normal": Normal(1.0),
    "small": Normal(0.01),
    "zeros": _keep_zeros,
}
"""The initializer that each `init` applies to dense layers. None selects the one that the layer declares."""


def assign_parameter(arrays: dict[str, Array], parameter: Parameter, value: ArrayLike) -> None:
    """Replace the parameter's array, so that a view that the user holds keeps its values."""
    name = format_parameter_name(parameter)
    values, old = to_real_array(name, value), parameter.view(arrays)
    if parameter.is_vector and values.shape == (*old.shape, 1):  # Textbooks write biases as a column.
        values = values[:, 0]
    if values.shape != old.shape:
        raise ValueError(f"{name} must have shape {old.shape}, not {values.shape}.")
    new = {parameter.name: allocate_aligned_zeros(parameter.region.end, old.dtype)}
    with np.errstate(over="ignore"):
        parameter.fill(new, values)
    if not np.isfinite(new[parameter.name]).all():
        raise ValueError(f"{name} must be finite in {old.dtype}.")
    arrays.update(new)


def resolve_frozen_names(net: Architecture, frozen: Iterable[int | str]) -> tuple[str, ...]:
    """Return the parameter names that `frozen` selects. An integer selects all arrays of that top-level layer."""
    if isinstance(frozen, str) or not isinstance(frozen, Iterable):
        raise ValueError(f"frozen must be a list of layer indices and parameter names, not {frozen!r}.")
    names, layer_count = set(), len(net.layers)
    for entry in frozen:
        if isinstance(entry, str) and entry in net.parameters_by_name:
            names.add(entry)
        elif isinstance(entry, Integral) and not isinstance(entry, bool) and -layer_count <= int(entry) < layer_count:
            names |= {p.name for layer in net.root.layers[int(entry)].walk() for p in layer.parameters.values()}
        else:
            raise ValueError(
                f"frozen contains {entry!r}: expected a layer index below {layer_count}, "
                f"or one of {list(net.parameters_by_name)}."
            )
    return tuple(name for name in net.parameters_by_name if name in names)


class ParameterDict(Mapping[str, Array]):
    """Every array of a network, by name. Assigning an entry, or writing into one, changes the network."""

    def __init__(
        self, net: Architecture, arrays: Callable[[], dict[str, Array]], validator: ParameterValidator
    ) -> None:
        self._parameters, self._arrays, self._validator = net.parameters_by_name, arrays, validator

    def __len__(self) -> int:
        return len(self._parameters)

    def __iter__(self) -> Iterator[str]:
        return iter(self._parameters)

    def __getitem__(self, name: str) -> Array:
        return self._validator.create_view(self._get_parameter(name), self._arrays())

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        self.update({name: value})

    def update(self, values: Mapping[str, ArrayLike]) -> None:
        """Assign several entries. If any is invalid, none is assigned."""
        arrays = dict(self._arrays())
        for name, value in values.items():
            assign_parameter(arrays, self._get_parameter(name), value)
        self._arrays().update(arrays)

    def _get_parameter(self, name: str) -> Parameter:
        if name not in self._parameters:
            raise KeyError(f"The network has no parameter {name!r}: expected one of {list(self._parameters)}.")
        return self._parameters[name]

    def __reduce__(self) -> tuple[type[dict[str, Array]], tuple[dict[str, Array]]]:
        """A copy or a pickle is a plain dict, with no reference to the network."""
        return dict, (dict(self),)

    def __repr__(self) -> str:
        return repr(dict(self))


class ParameterList(Sequence[Array]):
    """An array for each dense layer. Assigning an entry, or writing into one, changes the network.

    The entry of a layer without biases is a read-only vector of zeros.
    """

    def __init__(
        self, net: Architecture, key: str, arrays: Callable[[], dict[str, Array]], validator: ParameterValidator
    ) -> None:
        self._net, self._key, self._arrays, self._validator = net, key, arrays, validator

    def __len__(self) -> int:
        return len(self._net.dense_layers)

    @overload
    def __getitem__(self, layer: int) -> Array: ...
    @overload
    def __getitem__(self, layer: slice) -> list[Array]: ...
    def __getitem__(self, layer: int | slice) -> Array | list[Array]:
        if isinstance(layer, slice):
            return list(self)[layer]
        dense = self._net.dense_layers[layer]
        if self._key not in dense.parameters:
            return np.broadcast_to(np.zeros(1, self._net.dtype), dense.units)
        return self._validator.create_view(dense.parameters[self._key], self._arrays())

    def __setitem__(self, layer: int, value: ArrayLike) -> None:
        self._assign(self._arrays(), self._net.dense_layers[layer], value)

    def _assign(self, arrays: dict[str, Array], dense: Dense, value: ArrayLike) -> None:
        if self._key in dense.parameters:
            assign_parameter(arrays, dense.parameters[self._key], value)
        elif np.any(value):
            raise ValueError(f"{dense.qualified_name} has bias=False, so its biases must be zeros.")

    def assign_all(self, values: Iterable[ArrayLike]) -> None:
        values, arrays = list(values), dict(self._arrays())
        if len(values) != len(self):
            raise ValueError(f"The network has {len(self)} layers of weights and biases, not {len(values)}.")
        for dense, value in zip(self._net.dense_layers, values, strict=True):
            self._assign(arrays, dense, value)
        self._arrays().update(arrays)

    def __add__(self, other: Iterable[Array]) -> list[Array]:
        return [*self, *other]

    def __reduce__(self) -> tuple[type[list[Array]], tuple[list[Array]]]:
        """A copy or a pickle is a plain list, with no reference to the network."""
        return list, (list(self),)

    def __repr__(self) -> str:
        return repr(list(self))
