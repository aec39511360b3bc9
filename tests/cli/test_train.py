import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_diabetes, load_digits, load_wine
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import r2_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import deltaprop as dp

TRAIN = "train x.npy --labels y.npy --out m --seed 0"
QUICK = f"{TRAIN} --hidden 16 --epochs 100 --learning-rate 0.01 --weight-decay 0"


@pytest.mark.parametrize(
    ("load", "baseline"), [(load_wine, LogisticRegression), (load_digits, LogisticRegression), (load_diabetes, RidgeCV)]
)
def test_defaults_match_a_linear_model_on_few_rows(shell, load, baseline):
    x, y = load(return_X_y=True)
    x, x_test, y, y_test = train_test_split(x, y, train_size=min(300, len(x) * 2 // 3), random_state=0)
    shell.save_arrays(x=x, y=y)
    shell.expect_success(TRAIN)
    outputs = dp.load("m").predict(x_test)
    score = r2_score(y_test, outputs) if baseline is RidgeCV else np.mean(outputs.argmax(axis=1) == y_test)
    assert score > make_pipeline(StandardScaler(), baseline()).fit(x, y).score(x_test, y_test) - 0.03


def test_defaults_fit_a_noiseless_curve(shell):
    x = np.linspace(-3, 3, 200)
    shell.save_arrays(x=x[::2], y=np.sin(2 * x[::2]))
    shell.expect_success(TRAIN)
    assert r2_score(np.sin(2 * x[1::2]), dp.load("m").predict(x[1::2, None])) > 0.99


def test_gzipped_idx_images_are_flattened_and_keep_their_zeros(shell):
    x, y = load_digits(return_X_y=True)
    Path("images").write_bytes(gzip.compress(struct.pack(">4I", 0x803, len(x), 8, 8) + x.astype(np.uint8).tobytes()))
    Path("labels").write_bytes(struct.pack(">2I", 0x801, len(y)) + y.astype(np.uint8).tobytes())
    assert "classification, 10 classes" in shell.expect_success(
        "train images --labels labels --out m --epochs 5 --seed 0"
    )
    net = dp.load("m")
    assert (set(net.input_shift), set(net.input_scale)) == ({0}, {16})
    assert np.mean(net.predict(x).argmax(axis=1) == y) > 0.9


@pytest.mark.parametrize(
    ("names", "printed"),
    [
        (["owl", "cat", "été"], ["owl", "cat", "été"]),
        ([b"owl", b"cat", b"eel"], ["owl", "cat", "eel"]),
        ([2**40, -1, 7], ["1099511627776", "-1", "7"]),
        ([3.0, 1.0, 2.0], ["3", "1", "2"]),
        ([True, False, False], ["1", "0", "0"]),
    ],
)
def test_any_labels_are_returned_by_predict(shell, clusters, names, printed):
    shell.save_arrays(y=np.array(names)[clusters])
    shell.expect_success(QUICK)
    assert shell.expect_success("predict m x.npy").split() == [printed[index] for index in clusters]


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float32])
def test_one_hot_labels_are_the_classes_of_their_columns(shell, clusters, dtype):
    columns = np.array([3, 0, 2])[clusters]  # No row is of class 1.
    shell.save_arrays(y=np.eye(4, dtype=dtype)[columns], numbers=columns, narrow=np.eye(3)[clusters])
    assert "classification, 4 classes" in shell.expect_success(f"{QUICK} --validation 0.2")
    assert shell.expect_success("predict m x.npy").split() == [*map(str, columns)]
    for labels in "y.npy", "numbers.npy":
        assert "100.00%" in shell.expect_success(f"evaluate m x.npy --labels {labels}")
    assert "3 columns, but the model has 4 classes" in shell.expect_failure("evaluate m x.npy --labels narrow.npy")
    assert "regression, 4 targets" in shell.expect_success(f"{QUICK} --task regression")


@pytest.mark.parametrize(("shift", "scale"), [(0, 1e-9), (5e5, 1e5), (1.7e9, 1), (0, 1e200), (0, 1e-200)])
def test_regression_is_as_good_at_any_scale(shell, shift, scale):
    x = np.random.default_rng(0).normal(size=(300, 2))
    y = x @ [[1, 2], [-1, 0.5]]
    shell.save_arrays(x=shift + scale * x, y=shift + scale * y)
    assert "regression, 2 targets" in shell.expect_success(QUICK)
    assert r2_score(y, (dp.load("m").predict(shift + scale * x) - shift) / scale) > 0.995


@pytest.mark.parametrize("dtype", ["?", "u1", ">i2", "f2", ">f4"])
def test_inputs_of_any_dtype_and_order_train(shell, clusters, dtype):
    shell.save_arrays(x=np.asfortranarray(np.eye(3)[clusters], dtype))
    shell.expect_success(QUICK)
    assert "100.00%" in shell.expect_success("evaluate m x.npy --labels y.npy")


def test_task_overrides_the_inference(shell, clusters):
    assert "Task: regression, 1 target." in shell.expect_success(f"{QUICK} --task regression")
    assert r2_score(clusters, dp.load("m").predict(np.load("x.npy"))) > 0.95


def test_options_mean_what_they_do_in_the_library(shell, clusters):
    shell.expect_success(
        f"{TRAIN} --hidden 5,4 --activation tanh --optimizer sgd --learning-rate 0.2 --momentum 0.5 --batch-size 7 "
        "--epochs 10 --weight-decay 0.01 --device numpy --jobs 1"
    )
    x = np.load("x.npy")
    net = dp.Network([3, 5, 4, 3], "tanh", input_shift=x.mean(axis=0), input_scale=x.std(axis=0), seed=0)
    for rate, epochs in (0.2, 8), (0.02, 2):
        net.fit(x, clusters, optimizer=dp.SGD(rate, momentum=0.5), batch_size=7, epochs=epochs, weight_decay=0.01)
    np.testing.assert_allclose(dp.load("m").predict(x), net.predict(x), atol=1e-4)


def test_printed_seed_gives_the_same_file_again(shell, clusters):
    command = "train x.npy --labels y.npy --epochs 3 --validation 0.2"
    seed = shell.expect_success(f"{command} --out first").partition("Seed ")[2].partition(".")[0]
    shell.expect_success(f"{command} --out second --seed {seed}")
    assert Path("first").read_bytes() == Path("second").read_bytes()


def test_validation_rows_come_from_every_class_of_a_sorted_file(shell, clusters):
    printed = shell.expect_success(f"{QUICK} --validation 0.4")
    assert "54 samples, with 36 more held out" in printed
    assert "accuracy 100.00%" in printed


def test_validation_rows_are_not_trained_on(shell):
    rng = np.random.default_rng(0)
    shell.save_arrays(x=rng.normal(size=(100, 50)), y=rng.integers(4, size=100))
    shell.expect_success(f"{QUICK} --validation 0.5")
    history = dp.load("m").history
    assert history.cost[-1] < 0.05
    assert history.validation_accuracy[-1] < 0.5


@pytest.mark.parametrize(
    ("arrays", "options", "cause"),
    [
        ({"x": np.insert(np.ones((89, 3)), 41, np.nan, axis=0)}, "", "x.npy has NaN or infinity in row 41"),
        ({"y": np.insert(np.ones(89), 7, np.inf)}, "--validation 0.5", "y.npy has NaN or infinity in row 7"),
        ({"x": np.empty((0, 3))}, "", "x.npy contains no samples"),
        ({"x": np.full((90, 3), "a")}, "", "x.npy must contain real numbers"),
        ({"y": np.arange(89) % 2}, "", "y.npy has 89 rows of labels, but the data has 90"),
        ({"y": np.full(90, "cat")}, "", "Every label is 'cat'"),
        ({"y": np.full(90, "cat")}, "--task regression", "the labels are strings"),
        ({"y": np.linspace(0, 1, 90)}, "--task classification", "is continuous"),
        ({"y": np.tri(90)}, "--task classification", "one-hot rows, but row 1"),
        ({"y": np.tile([0, 1], (90, 1))}, "", "Every label is 1"),
        ({"y": np.array([b"\xe8", b"\xe9", b"a"] * 30)}, "", "y.npy has the label b'\\xe8', which is not UTF-8"),
        ({}, "--hidden 8,0", "--hidden"),
        ({}, "--activation rleu", "'relu'"),
        ({}, "--device abacus", "'cpu'"),
        ({}, "--momentum 0.9", "--optimizer sgd"),
        ({}, "--validation 1", "--validation"),
        ({}, "--validation 0.999", "leaves none"),
        ({}, "--learning-rate nan", "learning_rate"),
        ({}, "--weight-decay -1", "weight_decay"),
        ({}, "--optimizer sgd --learning-rate 1e30", "diverged"),
        ({}, "--resume", "no checkpoint"),
    ],
)
def test_failure_is_one_line_and_leaves_the_old_model(shell, clusters, arrays, options, cause):
    shell.save_arrays(**arrays)
    Path("m").write_text("old")
    assert cause in shell.expect_failure(f"{QUICK} {options}")
    assert Path("m").read_text() == "old"
    assert {path.name for path in Path().iterdir()} == {"m", "x.npy", "y.npy"}


@pytest.mark.parametrize(
    ("out", "cause"),
    [("x.npy", "overwrite the input"), ("./y.npy", "overwrite the input"), ("no/m", "No such"), (".", "directory")],
)
def test_unusable_out_is_rejected_before_training(shell, clusters, monkeypatch, out, cause):
    monkeypatch.delattr(dp.Network, "fit")
    assert cause in shell.expect_failure(f"{QUICK} --out {out}")
