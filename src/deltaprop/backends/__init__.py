"""Back ends: the same few matrix operations, on different hardware."""

import re
from collections.abc import Collection, Iterator
from functools import cache
from importlib.util import find_spec
from pkgutil import resolve_name

from deltaprop.backends.device import Device

HOSTS = {"cpu": "deltaprop.backends.cpu.program:CpuProgram", "numpy": "deltaprop.backends.numpy:NumpyProgram"}
"""The program class of each device that uses host memory. All other devices run the CUDA back end."""

_CUDA_NAME = re.compile(
    r"(cuda(:(?P<index>[0-9]+))?|(?P<interpreter>interpreter))(:(?P<precision>float32|tf32|bfloat16))?"
)
_EXAMPLE_NAMES = *HOSTS, "cuda", "cuda:1", "cuda:tf32", "cuda:bfloat16", "cuda:1:tf32"


class DeviceError(RuntimeError, ValueError):
    """The requested device is unavailable. There is no fallback to another device."""


class _DeviceNames(Collection[str]):
    """Contains every valid device name, and iterates over one example of each form."""

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and (name in HOSTS or bool(_CUDA_NAME.fullmatch(name)))

    def __iter__(self) -> Iterator[str]:
        return iter(_EXAMPLE_NAMES)

    def __len__(self) -> int:
        return len(_EXAMPLE_NAMES)


DEVICES = _DeviceNames()


@cache
def get_device(name: str) -> Device:
    """Open the device for a name in `DEVICES`, importing only its back end. Raise `DeviceError` on failure."""
    if not (match := _CUDA_NAME.fullmatch(name)):
        return Device(name, resolve_name(HOSTS[name]))
    if missing := [package for package in ("torch", "triton") if not find_spec(package)]:
        raise DeviceError(f"device={name!r} needs {' and '.join(missing)}. Install deltaprop's cuda extra.")
    from deltaprop.backends.cuda.runtime.device import CudaDevice

    return CudaDevice(name, None if match["interpreter"] else int(match["index"] or 0), match["precision"] or "float32")


HOST = get_device("numpy")
"""The owner of buffers in host memory, which are NumPy arrays."""
