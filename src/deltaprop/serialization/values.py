"""Encode Python values as JSON, and decode them. docs/model-file.md has the format."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from deltaprop.formulas.activations import Activation
from deltaprop.formulas.costs import Cost
from deltaprop.formulas.naming import get_formula_name, parse_formula_name

_MAX_PADDED_BYTES = 1024
_GENERATOR_NAMES = "MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"


def encode_value(value: Any) -> Any:
    """Return JSON types unchanged, and any other value as an object whose only key names its type."""
    match value:
        case np.generic():
            return encode_value(value.item())
        case float() if not math.isfinite(value):
            return {"float": repr(value)}
        case None | str() | int() | float():
            return value
        case np.ndarray():
            entries = value.astype(np.int64) if value.dtype.kind in "mM" else value
            return {"array": [value.dtype.str, encode_value(entries.tolist())]}
        case np.random.RandomState():
            return {"random_state": encode_value(value.get_state(legacy=False))}
        case Activation() | Cost():
            return {"formula": get_formula_name(value)}
        case Mapping():
            return {"dict": [[encode_value(key), encode_value(entry)] for key, entry in value.items()]}
        case tuple():
            return {"tuple": list(map(encode_value, value))}
        case Iterable():
            return list(map(encode_value, value))
    raise ValueError(f"A model file cannot store {value!r}. Use pickle for this model.")


def decode_value(value: Any, formulas: Sequence[Activation | Cost]) -> Any:
    match value:
        case list():
            return [decode_value(entry, formulas) for entry in value]
        case {"float": text}:
            return float(text)
        case {"array": [dtype, entries]}:
            is_wide = np.dtype(dtype).itemsize > _MAX_PADDED_BYTES  # Then text is not padded to itemsize.
            return np.array(decode_value(entries, formulas), np.dtype(dtype).kind if is_wide else dtype)
        case {"random_state": saved}:
            state = decode_value(saved, formulas)
            generators = {name: getattr(np.random, name) for name in _GENERATOR_NAMES}
            random = np.random.RandomState(generators[state["bit_generator"]](0))
            random.set_state(state)
            return random
        case {"formula": name}:
            return parse_formula_name(name, formulas)
        case {"dict": pairs}:
            return dict(decode_value(pairs, formulas))
        case {"tuple": entries}:
            return tuple(decode_value(entries, formulas))
    return value
