"""Streaming of inputs, their cache in device memory, CUDA tensors, and out-of-memory errors."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import deltaprop as dp
from deltaprop.backends import get_device
from deltaprop.backends.device import DeviceCachedArray, DeviceTensor, import_tensor
from deltaprop.backends.ops import NonFiniteDataError, Region, Steps, allocate_aligned_zeros
from tests.cases import make_problem
from tests.oracle import assert_close

FLOAT = np.dtype("float32")
TOTAL_REGION = Region.create_padded(0, 1, 3, FLOAT)


def accumulate_rows(ops):
    """Store each row, and add it to a total that halves at each step, so the result depends on the step order."""
    x, total = ops.gather("x", 3), ops.bind_matrix("total", TOTAL_REGION)
    ops.store("outputs", x)
    ops.column_sums(
        x, lambda xp, sums, total, factor: total / 2 + factor * sums, total, ops.load_coefficient(0), out=[total]
    )


def run_program(program, x, order):
    arrays = {
        "x": x,
        "outputs": np.empty((len(order), 3), FLOAT),
        "total": allocate_aligned_zeros(TOTAL_REGION.end, FLOAT),
    }
    program.run(arrays, Steps(np.arange(len(order) + 1), order, np.arange(len(order))[:, None]), None)
    return arrays["outputs"], arrays["total"][:3]


@pytest.fixture
def program(cuda):
    return get_device(cuda).compile_program(accumulate_rows, FLOAT, 1)


@pytest.mark.parametrize(("transfer_steps", "step_count"), [(2, 7), (1024, 22)], ids=["many transfers", "many graphs"])
@pytest.mark.parametrize("wrap_input", [np.asarray, DeviceCachedArray])
def test_steps_run_in_order_on_their_own_rows(program, monkeypatch, transfer_steps, step_count, wrap_input):
    monkeypatch.setattr("deltaprop.backends.cuda.runtime.program._MAX_TRANSFER_STEPS", transfer_steps)
    x, order = np.arange(15.0).reshape(5, 3), np.random.default_rng(0).integers(5, size=step_count)
    outputs, total = run_program(program, wrap_input(x), order)
    np.testing.assert_array_equal(outputs, x[order])
    assert_close(total, (np.arange(step_count) * 0.5 ** np.arange(step_count)[::-1]) @ x[order], 1e-6)


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", ">i2", "u4", "u8", "i8", "f2", ">f8"])
def test_streamed_and_cached_inputs_may_have_any_dtype_and_strides(program, dtype):
    x = np.array([[0, 1, 200], [-3, 100, 7]]).astype(dtype).repeat(2, axis=1)[::-1, ::2]
    x.flags.writeable = False
    for inputs in x, DeviceCachedArray(x):
        np.testing.assert_array_equal(run_program(program, inputs, np.array([1, 0]))[0], x[::-1].astype(FLOAT))


def test_input_is_cached_after_one_epoch_and_only_if_it_fits(program, context, monkeypatch):
    small, large = DeviceCachedArray(np.ones((2, 3))), DeviceCachedArray(np.ones((4, 3)))
    monkeypatch.setattr(context, "get_free_bytes", lambda: 3 * small.array.nbytes)
    run_program(program, small, np.array([0]))
    assert not small.device_copies
    for x, order in (small, [1]), (large, [0, 1, 2, 3]):
        run_program(program, x, np.array(order))
        x.array[...] = 2
    assert [run_program(program, x, np.array([0]))[0][0, 0] for x in (small, large)] == [1, 2]


def test_batched_models_use_one_copy_and_only_the_model_that_reads_nan_fails(program, context, set_model_count):
    x = np.array([[1, 2, 3], [4, np.nan, 6]])
    inputs = DeviceCachedArray(x), DeviceCachedArray(x)
    set_model_count(2)
    with ThreadPoolExecutor(2) as pool:
        finite, non_finite = (pool.submit(run_program, program, inputs[row], np.array([row] * 2)) for row in range(2))
    np.testing.assert_array_equal(finite.result()[0], x[[0, 0]])
    assert isinstance(non_finite.exception(), NonFiniteDataError)
    assert inputs[0].device_copies[context] is inputs[1].device_copies[context]


def test_fit_reads_an_input_that_was_modified_after_a_failed_fit(cuda):
    net, x, y = make_problem([3, 2], 2, device=cuda)
    x[1, 2] = np.nan
    with pytest.raises(ValueError, match="NaN in row 1, column 2") as failure:
        net.fit(x, y, epochs=1)
    x[1, 2] = 5  # The traceback still references the failed fit, and its device copy.
    assert net.fit(x, y, optimizer=dp.SGD(0), epochs=1).cost == pytest.approx([net.cost(x, y)])
    assert failure.traceback


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_cuda_tensor_is_read_in_place(cuda, to_cuda_tensor, monkeypatch, dtype):
    import torch

    net, _, y = make_problem([3, 2], 4, labels=True, device=cuda)
    reference, values = net.copy(), np.arange(-12, 12).reshape(3, 8) / 4
    x, reference.device = values.T[1::2], "numpy"
    tensor = to_cuda_tensor(torch.tensor(values, dtype=getattr(torch, dtype), requires_grad=True)).T[1::2]
    np.testing.assert_array_equal(import_tensor("x", tensor)[np.array([3, 0])], x[[3, 0]])
    assert_close(net.cost(tensor, to_cuda_tensor(torch.tensor(y))), reference.cost(x, y))
    monkeypatch.delattr(DeviceTensor, "__array__")
    assert_close(net.fit(tensor, y, batch_size=3, epochs=1).cost, reference.fit(x, y, batch_size=3, epochs=1).cost)
    assert_close(net.predict(tensor), reference.predict(x))


def test_program_that_first_ran_in_inference_mode_runs_outside_it(program):
    import torch

    for mode in True, False:
        with torch.inference_mode(mode):
            np.testing.assert_array_equal(run_program(program, np.eye(3), np.array([1]))[0], [[0, 1, 0]])


def test_invalid_cuda_tensor_raises_an_error_that_names_the_cause(cuda, to_cuda_tensor):
    import torch

    x = torch.tensor([[1, 2, 3], [4, np.inf, 6]])
    with pytest.raises(ValueError, match="x has infinity in row 1, column 1"):
        dp.Network([3, 2], device=cuda).predict(to_cuda_tensor(x))
    with pytest.raises(ValueError, match="x is on a GPU, but the device is 'cpu'"):
        dp.Network([3, 2]).predict(to_cuda_tensor(x))
    with pytest.raises(ValueError, match="x is on a GPU, but the device is 'numpy'"):
        get_device("numpy").prepare_inputs({"x": import_tensor("x", to_cuda_tensor(x))}, cache=False)
    with pytest.raises(ValueError, match="x must be a dense tensor of real numbers"):
        dp.Network([3, 2], device=cuda).predict(to_cuda_tensor(x * 1j))


def test_out_of_memory_frees_cached_executors_before_it_raises_memory_error(cuda, context, monkeypatch):
    import torch

    net, x, y = make_problem([3, 2], 40, device=cuda)
    net.predict(x[:1])
    allocate_zeros, initial_weights = torch.zeros, net.weights[0].copy()

    def limit_memory(is_exhausted):
        def allocate_or_raise(*arguments, **options):
            if is_exhausted(options["dtype"]):
                raise torch.OutOfMemoryError
            return allocate_zeros(*arguments, **options)

        monkeypatch.setattr(torch, "zeros", allocate_or_raise)

    limit_memory(lambda dtype: context.executors)
    assert net.predict(x).shape == (40, 2)
    assert get_device(cuda).allocate_zeros(3, FLOAT).size == 3
    limit_memory(lambda dtype: dtype == torch.uint8)  # The workspaces.
    with pytest.raises(MemoryError, match="a step on 32 rows takes .* GB. Reduce batch_size or the layer sizes"):
        net.fit(x, y, batch_size=32)
    np.testing.assert_array_equal(net.weights[0], initial_weights)


@pytest.mark.parametrize(
    ("error_code", "error_type", "message"),
    [(2, MemoryError, "Reduce batch_size"), (719, RuntimeError, "CUDA error")],
    ids=["cudaErrorMemoryAllocation", "cudaErrorLaunchFailure"],
)
def test_only_a_cuda_allocation_error_becomes_memory_error(cuda, context, monkeypatch, error_code, error_type, message):
    import torch

    def raise_cuda_error(launch_kernels):
        error = torch.AcceleratorError("CUDA error")
        error.error_code = error_code
        raise error

    context.executors.clear()
    monkeypatch.setattr(context, "capture_graph", raise_cuda_error)
    net, x, _ = make_problem([3, 2], 4, device=cuda)
    with pytest.raises(error_type, match=message):
        net.predict(x)
