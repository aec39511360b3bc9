"""scikit-learn's model in ONNX Runtime. deltaprop exports the graph, as skl2onnx fails with scikit-learn 1.10."""

from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from onnxruntime import InferenceSession, SessionOptions

import deltaprop as dp
from benchmarks.datasets import Dataset
from benchmarks.harness.workload import Variant, Workload
from benchmarks.suites.estimators.models import fit_prediction_model, get_arrays
from benchmarks.trainers.base import THREAD_VARIANTS


def build_predict(dataset: Dataset, dtype: str) -> Workload:
    """Compute only the labels, with variants whose blocks fit in the cache."""
    x, _ = get_arrays(dataset, dtype)
    model = fit_prediction_model("sklearn", dataset.case, dtype)
    with TemporaryDirectory() as directory:
        dp.export(dp.from_sklearn(model), path := Path(directory, "model.onnx"), format="onnx")
        graph = path.read_bytes()

    def create_variant(block_size: int, threads: int) -> Variant:
        options = SessionOptions()
        options.intra_op_num_threads = threads
        run = InferenceSession(graph, options, providers=["CPUExecutionProvider"]).run
        blocks = np.split(x, range(block_size, len(x), block_size))
        return Variant(
            lambda: np.concatenate([run(["label"], {"X": rows})[0] for rows in blocks]), f"{block_size=} {threads=}"
        )

    return Workload(
        [create_variant(block_size, **v) for block_size, v in product((512, 4096, len(x)), THREAD_VARIANTS)], np.mean
    )
