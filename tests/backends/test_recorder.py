import numpy as np
import pytest

from deltaprop.backends.ir.recorder import record_step
from deltaprop.backends.ops import Region


def bind_weights(ops, rows, columns):
    return ops.bind_matrix("w", Region.create_padded(0, rows, columns, np.dtype("float32")))


@pytest.mark.parametrize(
    ("issue_operation", "message"),
    [
        (lambda ops, x: ops.matmul(x, bind_weights(ops, 4, 2), lambda xp, z: z), r"mismatch.*\(-1, 3\), \(4, 2\)"),
        (lambda ops, x: ops.map(lambda xp, a, b: a + b, x, bind_weights(ops, 1, 4)), r"broadcast.*\(1, 4\)"),
        (lambda ops, x: ops.map(lambda xp, a: a, x, out=[bind_weights(ops, 1, 3)]), r"Outputs.*\(1, 3\)"),
        (lambda ops, x: ops.top_k(x, bind_weights(ops, 1, 3), 0), "positive k=0"),
        (lambda ops, x: ops.store("y", x.T), r"Only a batch.*\(3, -1\)"),
    ],
)
def test_invalid_shapes_raise_an_error_that_names_them(issue_operation, message):
    with pytest.raises(ValueError, match=message):
        record_step(lambda ops: issue_operation(ops, ops.gather("x", 3)), 4)
