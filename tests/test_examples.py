"""Run each example as a script, on a few synthetic digits in MNIST's file format."""

import gzip
import runpy
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

import deltaprop as dp

EXAMPLES = Path(__file__).parent.parent / "examples"


def encode_idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


@pytest.fixture
def mnist_directory(tmp_path):
    """Each digit is one fixed pattern, so any trained network reaches 100% accuracy."""
    patterns = 255 * (np.random.default_rng(0).random((10, 28, 28)) < 0.2)
    for split, rows, suffix, compress in ("train", 120, ".gz", gzip.compress), ("t10k", 20, "", bytes):
        labels = np.arange(rows) % 10
        (tmp_path / f"{split}-images-idx3-ubyte{suffix}").write_bytes(compress(encode_idx(patterns[labels])))
        (tmp_path / f"{split}-labels-idx1-ubyte{suffix}").write_bytes(compress(encode_idx(labels)))
    return tmp_path


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run_and_tokenize(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return [line.split() for line in capsys.readouterr().out.splitlines()]

    monkeypatch.syspath_prepend(EXAMPLES)
    yield run_and_tokenize
    for script in EXAMPLES.glob("*.py"):
        sys.modules.pop(script.stem, None)


def test_every_experiment_trains_and_is_documented(run_example, mnist_directory):
    _, *rows = run_example("nielsen.py", mnist_directory, "--seeds", 1)
    page = (EXAMPLES.parent / "docs" / "reproductions.md").read_text("utf-8").splitlines()
    assert len(rows) == 11
    for name, published, *_ in rows:
        assert any(f"`{name}`" in line and published in line for line in page)
    assert {name: best for name, _, best, *_ in rows}["cross-entropy-100"] == "100.00"


def test_seed_sweep_reports_each_seed_and_the_range(run_example, mnist_directory):
    _, *rows, summary = run_example("unlucky_starts.py", mnist_directory, "--seeds", 3, "--first-seed", 4)
    assert [row[0] for row in rows] == ["4", "5", "6"]
    assert summary[4:7:2] == [min((row[1] for row in rows), key=float), max((row[1] for row in rows), key=float) + ","]


def test_gradient_vanishes_more_in_a_deeper_network(run_example, mnist_directory):
    _, _, *rows = run_example(
        "vanishing_gradient.py", mnist_directory, "--steps", 3, "--plot", mnist_directory / "speeds.png"
    )
    two, three, four = (float(row[1]) for row in rows)
    assert 1 < two < three < four
    assert imread(mnist_directory / "speeds.png").std() > 0


def test_fit_matches_manual_descent_and_lbfgs_reaches_a_lower_loss(run_example, mnist_directory):
    _, *rows = run_example("full_batch.py", mnist_directory, "--iterations", 40)
    manual, with_fit, lbfgs = (float(row[1]) for row in rows)
    assert with_fit == pytest.approx(manual, abs=2e-5)
    assert lbfgs < with_fit


def parse_number_after(words, name):
    return float(words[words.index(name) + 1].rstrip(",%"))


def test_autoencoder_gradient_passes_ufldls_check(run_example):
    (words,) = run_example("autoencoder_gradient.py", "--latents", 2, "--rows", 10)
    assert 0 < parse_number_after(words, "=") < 1e-9
    assert parse_number_after(words, "over") == 2 * 2 * 64 + 2 + 64


@pytest.mark.parametrize(
    ("script", "target"), [("edge_detectors.py", 0.01), ("colour_edges.py", 0.035), ("pen_strokes.py", 0.1)]
)
def test_latents_reach_the_target_sparsity_and_are_plotted(run_example, mnist_directory, script, target):
    data = [mnist_directory] * (script == "pen_strokes.py")
    (words,) = run_example(script, *data, "--rows", 99, "--iterations", 30, "--plot", mnist_directory / "weights.png")
    assert parse_number_after(words, "activation") == pytest.approx(target, rel=0.3)
    assert imread(mnist_directory / "weights.png").std() > 0


def test_latents_of_five_digits_classify_the_other_five(run_example, mnist_directory):
    autoencoder, _, on_latents = run_example("self_taught.py", mnist_directory, "--iterations", 30)
    assert parse_number_after(autoencoder, "on") == 60
    assert parse_number_after(on_latents, "latents:") == 100


def test_stacked_network_classifies_before_and_after_fine_tuning(run_example, mnist_directory):
    _, _, before, _, after = run_example("stacked.py", mnist_directory, "--iterations", 15)
    assert parse_number_after(before, "layer:") == parse_number_after(after, "Fine-tuned:") == 100


@pytest.mark.usefixtures("run_example")
def test_fine_tuning_applies_weight_decay_only_to_the_softmax():
    rng, stacked = np.random.default_rng(0), runpy.run_path(str(EXAMPLES / "stacked.py"))
    x, y = rng.normal(size=(200, 2)), rng.integers(2, size=200)
    net = dp.Network([2, 1, 2], "sigmoid", dtype="float64", seed=0, device="numpy")
    stacked["fine_tune_network"](net, (x + y[:, None], y), 200)
    first, last = net.gradient(x + y[:, None], y).grad_weights
    assert abs(first).max() < 1e-6
    np.testing.assert_allclose(last, -3e-3 * net.weights[1], atol=1e-6)


@pytest.mark.parametrize(("content", "message"), [(None, "has neither t10k-labels"), (b"text", "t10k-labels")])
def test_error_names_a_missing_or_corrupt_file(run_example, mnist_directory, capsys, content, message):
    path = mnist_directory / "t10k-labels-idx1-ubyte"
    path.write_bytes(content) if content else path.unlink()
    with pytest.raises(SystemExit):
        run_example("nielsen.py", mnist_directory)
    assert message in capsys.readouterr().err
