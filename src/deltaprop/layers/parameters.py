"""Parameter declarations, their initializers, and their memory layout."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from deltaprop.backends.ops import Array, Matrix, Ops, Region

_COPY_TILE_SIZE, _ROWS_PER_DRAW = 256, 64
_RESERVED_NAMES = "z", "a", "delta", "moment"  # Steps have other arrays with names such as "z.0".

type Initializer = Callable[[np.random.Generator, Array], None]
"""Fills a parameter array in place."""


@dataclass(frozen=True)
class Constant:
    """Initialize every element to `value`."""

    value: float

    def __call__(self, random: np.random.Generator, array: Array) -> None:
        array[...] = self.value


@dataclass(frozen=True)
class Normal:
    """Initialize from N(0, std²)."""

    std: float

    def __call__(self, random: np.random.Generator, array: Array) -> None:
        for start in range(0, len(array), _ROWS_PER_DRAW):  # The same values as one draw, but cache-resident.
            rows = array[start : start + _ROWS_PER_DRAW]
            rows[...] = random.normal(0, self.std, rows.shape)


@dataclass(frozen=True)
class Uniform:
    """Initialize uniformly from [-bound, bound)."""

    bound: float

    def __call__(self, random: np.random.Generator, array: Array) -> None:
        array[...] = random.uniform(-self.bound, self.bound, array.shape)


class ParameterSpec(NamedTuple):
    """Declares a parameter, or non-trainable state, of a layer.

    Attributes:
        shape: As users see it: (fan_out, fan_in) or (size,). `Ops` sees the transpose, so a vector is a row.
        initializer: Fills the initial array.
        decay: Whether weight decay applies.
        trainable: False for state that the layer updates itself.
        unit_norm_rows: Whether updates keep each row of the `Ops` matrix at unit norm.
        transposed_layout: Whether `Ops` sees the matrix as (fan_out, fan_in).
        straight_through: Whether the gradient is a straight-through estimate, which gradient checks skip.
        indexed: Whether the stored name has a suffix that counts its occurrences, as in "weights.0".
    """

    shape: tuple[int, ...]
    initializer: Initializer = Constant(0.0)
    decay: bool = False
    trainable: bool = True
    unit_norm_rows: bool = False
    transposed_layout: bool = False
    straight_through: bool = False
    indexed: bool = True


class Parameter(NamedTuple):
    """An allocated parameter. Each has its own flat array, so that it can be replaced independently."""

    name: str
    spec: ParameterSpec
    region: Region
    packed_region: Region  # In an array that spans all parameters, such as the gradient or an optimizer moment.
    is_frozen: bool = False  # If so, `spec` is neither trainable nor decayed.

    @property
    def is_vector(self) -> bool:
        return len(self.spec.shape) == 1

    def bind(self, ops: Ops, packed: str = "") -> Matrix:
        """Return the parameter's matrix, or its region of the array named `packed`."""
        return ops.bind_matrix(packed, self.packed_region) if packed else ops.bind_matrix(self.name, self.region)

    def view(self, arrays: Mapping[str, Array], packed: str = "") -> Array:
        """Return the same elements as `bind`, as a writable array of shape `spec.shape`."""
        matrix = (
            self.packed_region.view_matrix(arrays[packed]) if packed else self.region.view_matrix(arrays[self.name])
        )
        return matrix[0] if len(self.spec.shape) == 1 else matrix if self.spec.transposed_layout else matrix.T

    def copy_values(self, arrays: Mapping[str, Array], packed: str = "") -> Array:
        """Return a contiguous copy of `view`."""
        view = self.view(arrays, packed)
        return _copy_tiles(view, np.empty(view.shape, view.dtype))

    def fill(self, arrays: Mapping[str, Array], values: Array, packed: str = "") -> None:
        """Overwrite `view` with `values`."""
        _copy_tiles(values, self.view(arrays, packed))


class ParameterAllocator:
    """Assigns unique names and regions to the parameters of one layer tree.

    Attributes:
        scope: The path of the layer that is being built, such as "layers[1][0]".
    """

    def __init__(self, dtype: np.dtype[Any], frozen_names: Collection[str] = ()) -> None:
        self._dtype, self._frozen_names, self._packed_size, self.scope = dtype, frozen_names, 0, "layers"
        self._name_counts: dict[str, int] = {}

    @contextmanager
    def enter_scope(self, suffix: str) -> Iterator[None]:
        self.scope += suffix
        yield
        self.scope = self.scope.removesuffix(suffix)

    def reserve_index(self, name: str) -> int:
        """Return the number of earlier reservations of `name`."""
        index = self._name_counts.get(name, 0)
        self._name_counts[name] = index + 1
        return index

    def allocate(self, name: str, spec: ParameterSpec) -> Parameter:
        if name in _RESERVED_NAMES:
            raise ValueError(f"The parameter name {name!r} is reserved, as are all of {_RESERVED_NAMES}.")
        if len(spec.shape) not in (1, 2) or min(spec.shape) < 1:
            raise ValueError(f"Parameter {name!r} has shape {spec.shape}: expected one or two sizes >= 1.")
        index = self.reserve_index(name)
        rows, columns = spec.shape if spec.transposed_layout else (*spec.shape, 1)[1::-1]
        region = Region.create_padded(0, rows, columns, self._dtype)
        stored_name = f"{name}.{index}" if spec.indexed or index else name
        if is_frozen := stored_name in self._frozen_names:
            spec = spec._replace(trainable=False, decay=False)
        parameter = Parameter(stored_name, spec, region, Region(self._packed_size, *region[1:]), is_frozen)
        self._packed_size += region.end
        return parameter


def _copy_tiles(source: Array, target: Array) -> Array:
    """A transposing copy is three times as fast in cache-sized tiles."""
    slices = ([slice(i, i + _COPY_TILE_SIZE) for i in range(0, size, _COPY_TILE_SIZE)] for size in target.shape)
    for tile in product(*slices):
        target[tile] = source[tile]
    return target
