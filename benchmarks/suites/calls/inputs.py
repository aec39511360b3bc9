"""The input files of the calls: data and fitted models."""

import gzip
import pickle
import struct
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

import deltaprop as dp


class Size(NamedTuple):
    row_count: int  # Of 144 inputs, for 144-200-100-12.
    width: int  # Of the two hidden layers of the model that is saved, loaded and exported.
    table_row_count: int  # Of 16 mixed columns.
    token_count: int  # Of 256 numbers, for 2,048 latents.


SIZES = {
    "small": Size(200, 32, 200, 1_024),
    "medium": Size(20_000, 800, 5_000, 25_600),
    "large": Size(200_000, 2_900, 50_000, 256_000),
}
INPUTS, HIDDEN, CLASSES = 144, (200, 100), 12


def write_inputs(directory: Path, size_name: str) -> None:
    size, rng = SIZES[size_name], np.random.default_rng(0)
    directory.mkdir()
    with warnings.catch_warnings(action="ignore"):  # Short fits raise convergence warnings.
        _write_networks(directory, size, rng)
        _write_tables(directory, size.table_row_count, rng)
        _write_autoencoders(directory, size.token_count, rng)


def _write_networks(directory: Path, size: Size, rng: np.random.Generator) -> None:
    import torch
    from sklearn.neural_network import MLPClassifier

    x = rng.standard_normal((size.row_count, INPUTS), np.float32)
    scores = np.tanh(x @ rng.standard_normal((INPUTS, 32), np.float32) / 12) @ rng.standard_normal((32, CLASSES))
    y = scores.argmax(axis=1)
    for name, array in {"x": x, "y": y, "target": scores[:, 0].astype(np.float32)}.items():
        np.save(directory / f"{name}.npy", array)
    pixels = (x.clip(0, 2) * 127).astype(np.uint8)
    header = struct.pack(">4I", 0x803, size.row_count, 12, 12)
    (directory / "images.gz").write_bytes(gzip.compress(header + pixels.tobytes(), compresslevel=1))

    for name, hidden in {"network": HIDDEN, "wide": (size.width, size.width)}.items():
        net = dp.Network([INPUTS, *hidden, CLASSES], seed=0)
        if name == "network":
            net.fit(x[:2000], y[:2000], epochs=5, record_layers=True, progress=False)
        net.save(directory / f"{name}.safetensors")
        layers = []
        for w, b in zip(net.weights, net.biases, strict=True):
            layers += [torch.nn.Linear(*w.shape[::-1]), torch.nn.ReLU()]
            layers[-2].load_state_dict({"weight": torch.tensor(w), "bias": torch.tensor(b)})
        torch.save(torch.nn.Sequential(*layers[:-1]), directory / f"{name}.pt")
        for label, estimator_class in {"sklearn": MLPClassifier, "deltaprop": dp.MLPClassifier}.items():
            model = estimator_class(hidden, random_state=0).partial_fit(x[:200], y[:200], classes=range(CLASSES))
            (directory / f"{name}-{label}.pickle").write_bytes(pickle.dumps(model))
        model.save(directory / f"{name}-mlp.safetensors")


def _write_tables(directory: Path, row_count: int, rng: np.random.Generator) -> None:
    import pandas as pd
    from catboost import CatBoostClassifier, CatBoostRegressor

    numbers, codes = rng.lognormal(size=(row_count, 12)).round(3), rng.zipf(1.5, (row_count, 4)) % (3, 8, 40, 300)
    signal = np.log(numbers[:, :6]) @ rng.normal(size=6) + np.sin(numbers[:, 6]) + np.cos(codes[:, 2])
    numbers[rng.random(numbers.shape) < 0.02] = np.nan
    table = pd.DataFrame(numbers).add_prefix("number_")
    category_columns = [f"word_{column}" for column in range(4)]
    table[category_columns] = np.char.add("type ", codes.astype(str))
    price = (signal + rng.normal(size=row_count)).round(3)
    labeled_table = table.assign(price=price)
    labeled_table.to_csv(directory / "table.csv", index=False)
    labeled_table.to_parquet(directory / "table.parquet")
    labeled_table.to_excel(directory / "table.xlsx", index=False, engine="xlsxwriter")
    # Both libraries' models are fitted on at most 5,000 rows, so that only the input grows.
    head, peer_options = slice(5000), {"cat_features": category_columns, "verbose": False, "allow_writing_files": False}
    for name, deltaprop_class, peer_class, y in (
        ("regressor", dp.TabularRegressor, CatBoostRegressor, price),
        ("classifier", dp.TabularClassifier, CatBoostClassifier, price > 0),
    ):
        deltaprop_class(random_state=0, progress=False).fit(table[head], y[head]).save(
            directory / f"{name}.safetensors"
        )
        peer_class(**peer_options).fit(table[head], y[head]).save_model(str(directory / f"{name}.cbm"))


def _write_autoencoders(directory: Path, token_count: int, rng: np.random.Generator) -> None:
    active_mask = (rng.random((token_count, 512), np.float32) < 0.02).astype(np.float32)
    x = active_mask @ rng.standard_normal((512, 256), np.float32)
    np.save(directory / "activations.npy", x)
    (directory / "shards").mkdir()
    for index, shard in enumerate(np.array_split(x.astype(np.float16), 8)):
        np.save(directory / "shards" / f"{index}.npy", shard)
    model = dp.SparseAutoencoder(2048, dp.TopK(16), max_iter=1, log_every=4, random_state=0, progress=False)
    model.fit(x[:20_000]).save(directory / "autoencoder.safetensors")
    dp.export(model, directory / "sparsify", format="sparsify")
