"""Buffer operations on every device, and state that stays in device memory between calls."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from deltaprop.backends import get_device
from deltaprop.backends.ops import CACHE_LINE_BYTES, Region, Steps, allocate_aligned_zeros, copy_aligned

FLOAT = np.dtype("float32")
BATCH_SIZE, LEARNING_RATE, MOMENTUM = 4, 0.01, 0.9


@pytest.fixture(params=["cpu", "numpy", "cuda"])
def device(request):
    return get_device(request.getfixturevalue("cuda") if request.param == "cuda" else request.param)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_buffers_round_trip_to_aligned_host_arrays(device, dtype):
    values = copy_aligned(np.arange(-3, 4, dtype=dtype))
    for buffer, expected in (device.to_device(values), values), (device.allocate_zeros(7, values.dtype), 0 * values):
        assert (buffer.size, buffer.dtype, buffer.nbytes) == (7, values.dtype, values.nbytes)
        array = device.to_host(device.copy(buffer))
        np.testing.assert_array_equal(array, expected, strict=True)
        assert array.ctypes.data % CACHE_LINE_BYTES == 0


def test_host_buffer_is_the_array_itself():
    device, array = get_device("cpu"), allocate_aligned_zeros(3, FLOAT)
    assert device.to_host(device.to_device(array)) is array


@pytest.mark.parametrize(("value", "expected"), [(3e38, True), (np.nan, False), (np.inf, False), (-np.inf, False)])
def test_is_finite_checks_every_buffer(device, value, expected):
    buffers = [device.to_device(np.array(values, FLOAT)) for values in ([1, 2], [3e38, 0, value])]
    assert device.is_finite(iter(buffers)) is expected
    assert device.is_finite([])


def test_squared_norm_does_not_overflow_float32(device):
    assert device.compute_squared_norm(device.to_device(np.array([3, -4], FLOAT) * 2.0**80)) == 25 * 2.0**160


def test_all_reduce_sums_buffers_over_two_ranks(cuda, run_python, tmp_path):
    script = """
        import numpy as np
        import torch.distributed as dist
        from deltaprop.backends import get_device

        dist.init_process_group("gloo", "file://{store}", rank={rank}, world_size=2)
        for device in get_device("cpu"), get_device("{cuda}"):
            buffer = device.to_device(np.array([1, 10], "float32") * ({rank} + 1))
            device.all_reduce(buffer)
            print(*device.to_host(buffer))
        dist.destroy_process_group()
    """

    def run_rank(rank):
        return run_python(script.format(store=tmp_path / "store", rank=rank, cuda=cuda), GLOO_SOCKET_IFNAME="lo")

    with ThreadPoolExecutor(2) as pool:
        assert [output.splitlines()[-2:] for output in pool.map(run_rank, range(2))] == [["3.0 30.0"] * 2] * 2


class LinearRegression:
    """Least squares by SGD with momentum, on one batch of rows."""

    def __init__(self, device, input_size, seed=0):
        random = np.random.default_rng(seed)
        self.x, self.y = random.normal(size=(BATCH_SIZE, input_size)), random.normal(size=(BATCH_SIZE, 16))
        self.inputs = device.prepare_inputs({"x": self.x, "y": self.y}, cache=True)
        self.region = Region.create_padded(0, input_size, 16, FLOAT)
        self.program = device.compile_program(self.record_step, FLOAT, BATCH_SIZE)

    def record_step(self, ops):
        def update(xp, gradient, weights, velocity):
            velocity = MOMENTUM * velocity + gradient
            return weights - LEARNING_RATE * velocity, velocity

        x, y = ops.gather("x", self.region.rows), ops.gather("y", 16)
        state = [ops.bind_matrix(name, self.region) for name in ("weights", "velocity")]
        (residual,) = ops.matmul(x, state[0], lambda xp, prediction, target: prediction - target, y)
        ops.matmul(x.T, residual, update, *state, out=state)

    def run_step(self, weights, velocity):
        steps = Steps(np.array([0, BATCH_SIZE]), np.arange(BATCH_SIZE))
        self.program.run({**self.inputs, "weights": weights, "velocity": velocity}, steps, None)

    def assert_weights_match_numpy(self, flat_weights, step_count):
        weights = velocity = np.zeros((self.region.rows, 16))
        for _ in range(step_count):
            velocity = MOMENTUM * velocity + self.x.T @ (self.x @ weights - self.y)
            weights = weights - LEARNING_RATE * velocity
        np.testing.assert_allclose(flat_weights.reshape(weights.shape), weights, 1e-4, 1e-6)


def test_program_updates_buffers_and_host_arrays_in_place_and_not_their_copies(device):
    model = LinearRegression(device, 5)
    weights, velocity = device.allocate_zeros(model.region.end, FLOAT), allocate_aligned_zeros(model.region.end, FLOAT)
    model.run_step(weights, velocity)
    snapshot = device.copy(weights)
    model.run_step(weights, velocity)
    model.assert_weights_match_numpy(device.to_host(snapshot), 1)
    model.assert_weights_match_numpy(device.to_host(weights), 2)


def test_transfers_with_device_buffers_do_not_depend_on_the_model_size(cuda, transferred_bytes):
    device, bytes_by_size = get_device(cuda), {}
    for input_size in 8, 64:
        model = LinearRegression(device, input_size)
        state = [device.allocate_zeros(model.region.end, FLOAT) for _ in range(2)]
        model.run_step(*state)  # Uploads the inputs and the constants.
        transferred_bytes.clear()
        state = [device.copy(buffer) for buffer in state]
        model.run_step(*state)
        assert device.is_finite(state)
        bytes_by_size[input_size] = +transferred_bytes
        host_state = [device.to_host(buffer) for buffer in state]
        model.assert_weights_match_numpy(host_state[0], 2)

    assert bytes_by_size[8] == bytes_by_size[64]
    assert bytes_by_size[64]["to_host"] == 0 < bytes_by_size[64]["to_device"] <= 256  # Row indices and one descriptor.
    transferred_bytes.clear()
    model.run_step(*host_state)
    state_bytes = 2 * 64 * 16 * FLOAT.itemsize
    assert transferred_bytes == {"to_host": state_bytes, "to_device": state_bytes + bytes_by_size[64]["to_device"]}


def test_threads_with_device_buffers_are_batched(cuda, model_counts, set_model_count):
    device = get_device(cuda)
    models = [LinearRegression(device, 5, seed) for seed in range(2)]
    models[1].program = models[0].program

    def train_model(model):
        state = [device.allocate_zeros(model.region.end, FLOAT) for _ in range(2)]
        for _ in range(2):
            model.run_step(*state)
        model.assert_weights_match_numpy(device.to_host(state[0]), 2)

    set_model_count(2)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train_model, models))
    assert model_counts == [2, 2]
