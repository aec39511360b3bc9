import numpy as np
import pytest

from deltaprop.exchange.onnx_graph import Graph
from deltaprop.exchange.onnx_ops import add_layers
from tests.layers.input_cases import copy_parameters, create_model
from tests.layers.test_input_layers import CASES, INPUT_SIZE, compute_reference_outputs, create_case


def create_onnx_session(model):
    onnxruntime = pytest.importorskip("onnxruntime")
    graph, net = Graph(model.engine.net.dtype), model.engine.net
    outputs = {"outputs": add_layers(graph, model.engine, model.train_state.parameters, "X")[-1]}
    content = graph.build_model({"X": (net.dtype, (net.input_size,))}, outputs).SerializeToString()
    return onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-5), ("float64", 1e-11)])
@pytest.mark.parametrize("case", CASES)
def test_onnx_outputs_match_the_reference(case, dtype, tolerance):
    model, samples = create_case(case, 21, dtype=dtype)
    (outputs,) = create_onnx_session(model).run(None, {"X": samples.x.astype(dtype)})
    expected = compute_reference_outputs(copy_parameters(model), samples.x, model.engine.net)
    np.testing.assert_allclose(outputs, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("index", [5, -1, 1.5, np.nan])
def test_onnx_model_rejects_an_invalid_index(index):
    session = create_onnx_session(create_model(CASES["embedding"], INPUT_SIZE))
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, {"X": np.array([[0.0, 0, 0, index]])})
