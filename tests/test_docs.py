"""Run the Python blocks of every page. An `output` block holds what the Python block before it prints."""

import re
import sys
import textwrap
import types
from pathlib import Path

import autograd
import autograd.numpy as anp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import deltaprop as dp

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BACKPROPAGATION = ROOT / "docs" / "backpropagation.md"
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def extract_blocks(page):
    """Return each fenced block's language, text, and the number of lines before it."""
    text = page.read_text("utf-8")
    return [(m[1], textwrap.dedent(m[2]), text.count("\n", 0, m.start(2))) for m in FENCE.finditer(text)]


@pytest.fixture
def namespace(monkeypatch, tmp_path):
    """Yield the namespace of a real module, where dataclasses and pickle look up the classes that a page defines."""
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", lambda: None)
    yield vars(module)
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs_and_prints_what_it_shows(page, namespace, capsys):
    for module in "onnxruntime", "torch":
        if f"import {module}" in page.read_text("utf-8"):
            pytest.importorskip(module)
    printed = None
    for language, text, offset in extract_blocks(page):
        if language == "python":
            exec(compile("\n" * offset + text, page, "exec"), namespace)  # A traceback then names the page's line.
            printed = capsys.readouterr().out
        elif language == "output":
            assert printed == text, f"{page.name}, line {offset + 1}"


def test_api_reference_lists_each_public_name_once():
    text = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/api/*.md"))
    assert sorted(re.findall(r"^::: deltaprop\.(\w+)$", text, re.MULTILINE)) == sorted(dp.__all__)


def sigmoid(z):
    return 1 / (1 + anp.exp(-z))


def compute_reference_step(weights, biases, x, y):
    def forward(weights, biases, z_offsets):
        z, a = [], [x]
        for w, b, z_offset in zip(weights, biases, z_offsets, strict=True):
            z.append(anp.dot(w, a[-1]) + b + z_offset)
            a.append(sigmoid(z[-1]))
        return {"z": z, "a": a[1:], "cost": anp.sum((a[-1] - y) ** 2) / 2}

    point = weights, biases, [np.zeros_like(b) for b in biases]
    gradients = autograd.grad(lambda point: forward(*point)["cost"])(point)
    return forward(*point) | dict(zip(("grad_weights", "grad_biases", "delta"), gradients, strict=True))


def parse_numbers(cell):
    return eval(f"[{cell}]".translate(str.maketrans({";": ",", "×": "*", "²": "**2"})), {"σ": sigmoid})


def test_worked_example_matches_autograd_and_backprop(namespace):
    exec(next(text for language, text, _ in extract_blocks(BACKPROPAGATION) if language == "python"), namespace)
    net, step, x, y = (namespace[name] for name in ("net", "step", "x", "y"))
    oracle = compute_reference_step(list(net.weights), list(net.biases), np.ravel(x), np.ravel(y))
    row = re.compile(r"^\| \w+ \| `(.+)` \| (.+) \| ([-\d.,; ]+) \|$", re.MULTILINE)
    rows = row.findall(BACKPROPAGATION.read_text("utf-8"))
    assert len(rows) == 11
    for quantity, expression, result in rows:
        for source in oracle, {name: getattr(step, name) for name in oracle}:
            assert np.ravel(eval(quantity, dict(source))).round(4).tolist() == parse_numbers(result), quantity
        assert parse_numbers(expression) == pytest.approx(parse_numbers(result), abs=2e-4), quantity
