"""The examples' argument parser, and MNIST with Nielsen's training/validation split."""

from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path
from typing import NamedTuple

import numpy as np

import deltaprop as dp


class Digits(NamedTuple):
    images: np.ndarray  # (rows, 784), from 0 to 1
    labels: np.ndarray


class Mnist(NamedTuple):
    training: Digits  # The first 50,000 training images.
    validation: Digits  # The last 10,000.
    test: Digits

    def take_training_rows(self, row_count: int) -> Digits:
        """Return the first `row_count` of all 60,000 training images, as UFLDL uses no validation set."""
        return Digits(
            *(np.concatenate(parts)[:row_count] for parts in zip(self.training, self.validation, strict=True))
        )


def create_parser(description: str) -> ArgumentParser:
    parser = ArgumentParser(description=description)
    parser.add_argument("mnist", type=read_mnist, help="the directory with MNIST's four IDX files, gzipped or not")
    return parser


def parse_positive_integer(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def read_mnist(directory: str) -> Mnist:
    images, labels = _read_digits(Path(directory), "train")
    split_index = len(images) * 5 // 6
    test = _read_digits(Path(directory), "t10k")
    return Mnist(
        Digits(images[:split_index], labels[:split_index]), Digits(images[split_index:], labels[split_index:]), test
    )


def _read_digits(directory: Path, prefix: str) -> Digits:
    images, labels = (
        _read_idx_file(directory, f"{prefix}-images-idx3-ubyte"),
        _read_idx_file(directory, f"{prefix}-labels-idx1-ubyte"),
    )
    return Digits(images.reshape(len(images), -1) / np.float32(255), labels)


def _read_idx_file(directory: Path, name: str) -> np.ndarray:
    for path in directory / name, directory / f"{name}.gz":
        if path.is_file():
            try:
                return dp.read_array(path)
            except ValueError as error:
                raise ArgumentTypeError(str(error)) from None
    raise ArgumentTypeError(f"{directory} has neither {name} nor {name}.gz")
