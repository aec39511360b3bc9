"""Argument validators that several packages share."""

import math
from collections.abc import Collection
from numbers import Integral, Real


def validate_number(name: str, value: object, *, below: float = math.inf, zero_allowed: bool = True) -> float:
    """Return `value` as a float. Raise ValueError unless 0 <= value < below, or 0 < value without `zero_allowed`."""
    if not isinstance(value, float | Real) or not 0 <= float(value) < below or (value == 0 and not zero_allowed):
        bounds = (">= 0" if zero_allowed else "> 0") + (f" and < {below}" if below < math.inf else "")
        raise ValueError(f"{name} must be a finite number {bounds}, not {value!r}.")
    return float(value)


def validate_field(owner: object, name: str, *, below: float = math.inf, zero_allowed: bool = True) -> None:
    """Validate a field of a frozen dataclass and convert it to a float, which kernels read at run time."""
    object.__setattr__(owner, name, validate_number(name, getattr(owner, name), below=below, zero_allowed=zero_allowed))


def validate_integer(name: str, value: object, minimum: int) -> int:
    """Return `value` as an int. Raise ValueError if it is a bool, not an integer, or less than `minimum`."""
    if isinstance(value, bool) or not isinstance(value, int | Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer >= {minimum}, not {value!r}.")
    return int(value)


def validate_choice(name: str, value: str, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def validate_n_jobs(n_jobs: int | None) -> int | None:
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise ValueError(f"n_jobs must be a number of threads, or None or -1 for every core, not {n_jobs!r}.")
    return n_jobs if n_jobs is None else int(n_jobs)
