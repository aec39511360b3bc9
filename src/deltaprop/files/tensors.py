"""Convert PyTorch tensors and safetensors files to NumPy arrays, without importing PyTorch."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

_RAW_BFLOAT16 = np.dtype("V2")  # The dtype that `np.save` writes for bfloat16.

_DTYPES = {"BF16": _RAW_BFLOAT16, "BOOL": np.dtype(bool)} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind in "fiu"
    for size in (1, 2, 4, 8)
    if (kind, size) != ("f", 1)
}


def map_tensors(path: Path) -> dict[str, NDArray[Any]]:
    """Memory-map each tensor of a safetensors file read-only. A corrupt file raises `ValueError`.

    The `safetensors` library only validates the file, because it returns copies.
    """
    with path.open("rb") as file:
        try:
            with safetensors.safe_open(path, "numpy") as reader:
                names = reader.keys()
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is truncated, corrupt or not a safetensors file: {error}.") from None
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
        tensors: dict[str, NDArray[Any]] = {}
        for name in names:
            dtype, shape, offset = header[name]["dtype"], tuple(header[name]["shape"]), header[name]["data_offsets"][0]
            if dtype not in _DTYPES:
                raise ValueError(f"{path} stores {name!r} as {dtype}. Save it in float16, bfloat16 or float32.")
            if 0 in shape:  # An empty range cannot be mapped.
                tensors[name] = np.empty(shape, _DTYPES[dtype])
            else:
                tensors[name] = np.memmap(file, _DTYPES[dtype], "r", data_start + offset, shape)
    return tensors


def convert_to_array(name: str, value: Any) -> NDArray[Any]:
    """Convert an array, a data frame or a tensor to an array of real numbers or bfloat16, avoiding a copy."""
    if hasattr(value, "toarray"):
        raise TypeError(f"{name} is a sparse matrix, but dense rows are needed. Pass its toarray().")
    if hasattr(value, "detach"):
        value = _convert_torch_tensor(value.detach().cpu())
    return np.asanyarray(value) if _is_bfloat16(getattr(value, "dtype", None)) else validate_real_array(name, value)


def validate_real_array(name: str, value: Any) -> NDArray[Any]:
    """Return `value` as an array of real numbers. Objects and long doubles are converted to float64."""
    raise_if_masked(name, value)
    try:
        array = value if isinstance(value, np.memmap) else np.asarray(value)
        if array.dtype.kind == "O" or (array.dtype.kind == "f" and array.itemsize > 8):
            array = array.astype(np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name} must be an array of real numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be an array of real numbers, not of {array.dtype}.")
    return array


def raise_if_masked(name: str, value: Any) -> None:
    """Raise `ValueError` for a masked array, or a list of them, with masked entries: `np.asarray` drops the mask."""
    masked_module = sys.modules.get("numpy.ma")
    if type(value) is np.ndarray or masked_module is None:
        return
    row_indices: Any
    if isinstance(value, list | tuple):
        has_masked_rows = any(issubclass(row_type, masked_module.MaskedArray) for row_type in set(map(type, value)))
        row_indices = np.flatnonzero([masked_module.is_masked(row) for row in value]) if has_masked_rows else []
    elif isinstance(value, masked_module.MaskedArray) and value.dtype.names is None:
        row_indices = np.atleast_1d(value.mask).nonzero()[0]
    else:
        return
    if len(row_indices):
        raise ValueError(
            f"{name} has a masked value in row {row_indices[0]}. Fill it in with {name}.filled(value), or drop the row."
        )


def upcast_bfloat16(array: NDArray[Any]) -> NDArray[Any]:
    """Return `array` in float32 if it is bfloat16, and otherwise unchanged."""
    if not _is_bfloat16(array.dtype):
        return array
    import ml_dtypes

    return np.array(array.view(ml_dtypes.bfloat16), np.float32)


def _is_bfloat16(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and (dtype == _RAW_BFLOAT16 or dtype.type.__name__ == "bfloat16")


def _convert_torch_tensor(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(_RAW_BFLOAT16)
    is_float8 = tensor.is_floating_point() and tensor.element_size() == 1
    return (tensor.half() if is_float8 else tensor).numpy()
