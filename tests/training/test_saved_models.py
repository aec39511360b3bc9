"""Every later version must open the files in `saved`. Add to them, and never regenerate them.

Each JSON file contains inputs and targets, the predictions when the model was saved, and the first layer's weights
after one more epoch. The NumPy back end computed them.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import deltaprop as dp
from tests.cases import Softsign

SAVED = Path(__file__).parent / "saved"


@dataclass(frozen=True)
class QuarticCost(dp.Cost):
    def value(self, xp, a, y):
        return (a - y) ** 4 / 4

    def slope(self, xp, a, y):
        return (a - y) ** 3


CUSTOM_FORMULAS = [Softsign(0.5), QuarticCost()]


@pytest.mark.parametrize(
    ("name", "formulas", "tolerance"), [("built-in-1", [], 1e-6), ("own-formulas-1", CUSTOM_FORMULAS, 1e-13)]
)
def test_file_of_an_earlier_version_predicts_and_resumes_identically(device, name, formulas, tolerance):
    net = dp.load(SAVED / f"{name}.safetensors", formulas=formulas, device=device)
    expected = json.loads((SAVED / f"{name}.json").read_text())
    np.testing.assert_allclose(net.predict(expected["x"]), expected["predictions"], rtol=0, atol=tolerance)
    net.fit(expected["x"], expected["y"], optimizer=dp.Adam(0.05), batch_size=2, epochs=1)
    np.testing.assert_allclose(net.weights[0], expected["next_weights"], rtol=0, atol=tolerance)
    assert len(net.history.cost) == 4


def test_file_of_an_earlier_version_has_its_classes_and_scaling():
    net = dp.load(SAVED / "built-in-1.safetensors")
    assert (net.classes, net.input_shift.tolist(), net.input_scale.tolist()) == (("a", "b", "c"), [1, 2], [3, 3])


@pytest.mark.parametrize(
    ("formulas", "missing"),
    [([], "Softsign"), ([Softsign(0.6), QuarticCost()], "Softsign"), ([Softsign(0.5), dp.Quadratic()], "Quartic")],
)
def test_missing_or_different_custom_formula_raises(formulas, missing):
    with pytest.raises(ValueError, match=rf"formulas=\[{missing}"):
        dp.load(SAVED / "own-formulas-1.safetensors", formulas=formulas)


def test_custom_formula_matches_after_renaming():
    class RenamedSoftsign(Softsign):
        pass

    net = dp.load(SAVED / "own-formulas-1.safetensors", formulas=[QuarticCost(), RenamedSoftsign(0.5)])
    assert net.architecture.activations[0] == RenamedSoftsign(0.5)


def test_corrupt_file_raises_a_one_line_error_with_the_cause(tmp_path):
    original = (SAVED / "built-in-1.safetensors").read_bytes()
    corrupted = original[:-9] + bytes([original[-9] ^ 1]) + original[-8:]
    for content, message in (
        (original[:-1], "is truncated"),
        (corrupted, "has changed"),
        (b"x,y\n" * 50, "not a deltaprop"),
    ):
        (tmp_path / "net").write_bytes(content)
        with pytest.raises(ValueError, match=f"^.*{message}.*$"):
            dp.load(tmp_path / "net")
