"""Device names, the errors for an unavailable device, and the PyTorch calls that need a GPU."""

from unittest.mock import MagicMock, create_autospec

import numpy as np
import pytest

import deltaprop as dp
from deltaprop.backends import DeviceError, get_device


@pytest.fixture
def mock_cuda(cuda, monkeypatch):
    """A mock of `torch.cuda` with two H100s. Its functions check their arguments against the real signatures."""
    import torch

    from deltaprop.backends.cuda.runtime import device

    mock = MagicMock()
    for name in "Stream", "CUDAGraph", "graph", "stream", "device", "current_stream":
        setattr(mock, name, create_autospec(getattr(torch.cuda, name)))
    mock.device_count.return_value, mock.get_device_capability.return_value = 2, (9, 0)
    monkeypatch.setattr(torch, "cuda", mock)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(device, "open_context", device.open_context.__wrapped__)
    get_device.cache_clear()
    yield mock
    get_device.cache_clear()


@pytest.mark.parametrize(
    ("name", "index", "precision"),
    [("cuda", 0, "float32"), ("cuda:12", 12, "float32"), ("cuda:tf32", 0, "tf32"), ("cuda:1:bfloat16", 1, "bfloat16")],
)
def test_device_name_selects_the_gpu_index_and_the_precision(mock_cuda, name, index, precision):
    mock_cuda.device_count.return_value = 16
    device = get_device(name)
    program = device.compile_program(lambda ops: None, np.dtype("float32"), 1)
    assert (device.context.device.index, program._precision) == (index, precision)


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cuda:float16", "cuda:tf32:1", "cpu:tf32", "cuda\n"])
def test_invalid_device_name_raises_an_error_that_lists_valid_names(name):
    x, y = np.arange(40.0).reshape(20, 2), np.arange(20.0)
    for model_class in dp.MLPRegressor, dp.TabularRegressor, dp.SparseAutoencoder:
        with pytest.raises(ValueError, match="device.*'cuda:1:tf32'"):
            model_class(device=name).fit(x, *[y] * (model_class is not dp.SparseAutoencoder))


def test_only_cuda_imports_pytorch_and_triton_and_names_them_if_missing(run_python):
    output = run_python("""
        import sys
        sys.modules["torch"] = sys.modules["triton"] = None
        import deltaprop as dp
        dp.Network([1, 2]).fit([[1]], [0])
        try:
            dp.Network([1, 2], device="cuda").predict([[1]])
        except RuntimeError as error:
            print(error)
    """)
    assert output.startswith("device='cuda' needs torch and triton. Install deltaprop's cuda extra")


def test_unavailable_gpu_raises_device_error_without_fallback(mock_cuda, monkeypatch):
    def assert_device_error(device, message):
        with pytest.raises(DeviceError, match=message):
            dp.Network([11, 2], device=device).predict(np.ones((1, 11)))

    assert_device_error("cuda:2", "cuda:2 does not exist: expected a GPU index from 0 to 1")
    mock_cuda.get_device_capability.return_value = 7, 5
    assert_device_error("cuda", "cuda:0 has compute capability 7.5: expected 8.0 or more")
    mock_cuda.is_available.return_value = False
    assert_device_error("cuda", "finds no NVIDIA GPU")
    monkeypatch.setattr("torch.version.cuda", None)
    assert_device_error("cuda", "needs a CUDA build of PyTorch")


def test_graph_is_captured_on_a_stream_of_the_selected_gpu(mock_cuda):
    context, is_capturing = get_device("cuda:1").context, []
    with context.streams[0].activate():
        replay = context.capture_graph(lambda: is_capturing.append(mock_cuda.graph.return_value.__enter__.called))
    assert (is_capturing, replay) == ([True], mock_cuda.CUDAGraph.return_value.replay)
    for function in mock_cuda.Stream, mock_cuda.device, mock_cuda.current_stream:
        assert str(function.call_args.args[0]) == "cuda:1"
    context.streams[0].wait_stream(context.streams[1])
    context.streams[0].synchronize()
    assert [call[0] for call in mock_cuda.Stream.return_value.method_calls] == ["wait_stream", "synchronize"]
