"""The processor and library versions of a run."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

from joblib import cpu_count

LIBRARIES = ("deltaprop", "llvmlite", "numpy", "scikit-learn", "torch", "jax", "optax", "onnxruntime")


def clear_environment_overrides() -> None:
    """Let worker processes autodetect OpenBLAS kernels, and cache bytecode as an installed wheel does."""
    for name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE":
        os.environ.pop(name, None)


def describe_machine() -> dict[str, str]:
    """Return the processor, operating system and library versions."""
    return {
        "processor": f"{_describe_processor()}, {cpu_count()} cores",
        "system": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "libraries": ", ".join(f"{name} {_get_version(name)}" for name in LIBRARIES),
    }


def _describe_processor() -> str:
    path = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", path.read_text() if path.exists() else "", re.MULTILINE))
    if not {"model name", "cpu family", "model", "flags"} <= fields.keys():
        return platform.processor() or platform.machine()
    # A virtual machine may hide the model name, but not its family and model.
    instruction_set = next((flag for flag in ("avx512f", "avx2") if flag in fields["flags"].split()), "no avx2")
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']}, {instruction_set})"


def _get_version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "(not installed)"
