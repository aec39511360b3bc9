"""Check that the ranks of a process group run the same fit, and give them one initial state."""

import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import fields

import numpy as np

from deltaprop.backends import HOST
from deltaprop.backends.ops import Array
from deltaprop.training.config import TrainingConfig
from deltaprop.training.distributed import ProcessGroup
from deltaprop.training.samples import Samples
from deltaprop.training.state import TrainableModel, TrainState

_VALUES_PER_BLOCK = 1 << 18


def describe_options(options: Mapping[str, object], *excluded: str) -> dict[str, str]:
    """Return the options as text without memory addresses, so that it is equal in every process."""
    return {name: re.sub(r" at 0x\w+", "", repr(value)) for name, value in options.items() if name not in excluded}


def synchronize_state(model: TrainableModel, config: TrainingConfig) -> TrainState:
    """Return the state of rank 0, so that a model needs no seed. Raise `ValueError` if the models or options differ."""
    group, engine, net, state = config.group, model.engine, model.engine.net, model.get_host_state()
    architecture = {field.name: getattr(net, field.name) for field in fields(net) if field.compare}
    group.check_ranks_match(
        describe_options(vars(config), "group")
        | describe_options({"sizes": net.sizes, "formula_names": net.formula_names} | architecture)
        | {
            "the checksum of the input scaling": compute_checksum(engine.scaling.values()),
            "the epochs trained so far": len(model.history),
            "the type of device": type(engine.device).__name__,
        }
    )
    counters = repr(state.replace(parameters={}, moments={}))
    if len(set(group.all_gather((counters, compute_checksum(state.buffers.values()))))) == 1:
        return state
    return group.broadcast_object(state).replace(device=HOST).copy()  # Unpickled arrays are not aligned.


def check_data_matches(group: ProcessGroup, samples: Samples, row_count: int) -> None:
    """Raise `ValueError` if the ranks' `samples` differ. At least `row_count` evenly spaced rows are compared."""
    stride, arrays = len(samples) // row_count or 1, samples.get_arrays()
    group.check_ranks_match(
        {
            "the number of rows": len(samples),
            **{f"the checksum of {name}": compute_checksum([rows[::stride]]) for name, rows in arrays.items()},
            "the mean of sample_weight": samples.weight_scale,
            "the rows in an epoch": row_count,
        }
    )


def compute_checksum(arrays: Iterable[Array]) -> int:
    checksum = 0
    for array in arrays:
        block_rows = _VALUES_PER_BLOCK // (array[:1].size or 1) or 1
        for start in range(0, len(array), block_rows):
            checksum = zlib.crc32(np.ascontiguousarray(array[start : start + block_rows]).data, checksum)
    return checksum
