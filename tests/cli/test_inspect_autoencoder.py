import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import deltaprop as dp
from deltaprop.exchange.export import export
from tests.cli.pages import parse_rows, run_inspect


def save_autoencoder(components, **options):
    """Its latents are a row's products with the components, where those are positive."""
    latents, width = np.shape(components)
    model = dp.SparseAutoencoder.from_weights(
        dp.TopK(latents), components, np.zeros(latents), components, np.zeros(width), **options
    )
    model.save("m")
    return model


def test_model_without_data_shows_its_log_and_says_what_is_missing(shell):
    x = np.random.default_rng(0).normal(size=(64, 3))
    dp.SparseAutoencoder(6, dp.TopK(2), batch_size=16, max_iter=2, metadata={"hook": "<h>"}).fit(x).save("m")
    sections = run_inspect(shell, "")
    assert parse_rows(sections["Architecture"])[0][:3] == ["3", "6", "TopK(k=2)"]
    assert "At the last logged step, 8, it had trained on 128 rows" in sections["Training"]
    assert "hook: &lt;h&gt;" in sections["Metadata"]
    assert "Pass data" in sections["Reconstruction"]


def test_top_rows_are_found_in_their_shards_without_padding_or_skipped_positions(shell):
    save_autoencoder(np.eye(3))
    first, second, mask = np.zeros((2, 3, 3)), np.zeros((2, 3, 3)), np.array([[1, 1, 1], [1, 1, 0]])
    first[:, 0], first[1, 2] = 99, 99  # Skipped, and masked.
    first[0, 2, 0], second[1, 1, 0], second[0, 1, 1] = 2, 5, 3
    Path("shards").mkdir()
    for name, x in ("a1", first), ("a2", second), ("other", second + 99):
        save_file({"x": x, "unused": x + 99, "keep": mask}, f"shards/{name}.safetensors")
    sections = run_inspect(shell, "shards --pattern a* --key x --mask keep --skip 1")
    assert "Reconstruction of 6 rows" in sections["Reconstruction"]
    assert parse_rows(sections["Reconstruction"]) == [["1", "0", "0.5", "0.3333", "1", "1"]]
    assert parse_rows(sections["Top activations"]) == [
        ["0", "33.3%", "5 in a2.safetensors [1, 1]", "2 in a1.safetensors [0, 2]", "", ""],
        ["1", "16.7%", "3 in a2.safetensors [0, 1]", "", "", ""],
    ]


def test_several_files_without_activations(shell):
    save_autoencoder(np.eye(3))
    shell.save_arrays(a=-np.ones((2, 3)), b=-np.eye(3))
    sections = run_inspect(shell, "a.npy b.npy")
    assert "Reconstruction of 5 rows" in sections["Reconstruction"]
    assert "No latent fires" in sections["Top activations"]


@pytest.mark.parametrize(("shape", "smooth"), [((16, 16), True), ((16, 16), False), ((8, 8, 3), True)])
def test_square_width_is_an_image_only_if_the_weights_look_like_one(shell, shape, smooth):
    noise = np.random.default_rng(0).normal(size=(4, *shape))
    save_autoencoder((noise.cumsum(axis=1) if smooth else noise).reshape(4, -1))
    assert re.findall(r"\d+ × \d+", run_inspect(shell, "")["Weights"]) == [f"{shape[0]} × {shape[1]}"] * smooth


def test_exported_directory_is_a_model_too(shell):
    export(save_autoencoder(np.eye(3)), "directory", format="sparsify")
    shell.expect_success("inspect directory --out r.html")
    assert "TopK(k=3)" in Path("r.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("wide.npy", "wide.npy has rows of width 4, but the model takes 3"),
        ("nan.npy", "nan.npy has NaN in row 0"),
        ("wide.npy --labels wide.npy", "--labels does not apply: m is an autoencoder"),
        ("--skip 0", "--skip does not apply: no DATA"),
    ],
)
def test_failure_is_one_line(shell, arguments, cause):
    save_autoencoder(np.eye(3))
    shell.save_arrays(wide=np.eye(4), nan=np.full((1, 3), np.nan))
    assert cause in shell.expect_failure(f"inspect m {arguments} --out r.html")
