import json
import os
import re
import shutil
import subprocess
from html import unescape
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import deltaprop as dp
from deltaprop.cli.app import run

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
    "--allow-file-access-from-files",  # So that the probe may look into its frames.
    *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
]
CLASSES = ["<script>document.title='ran'</script>", '"><img src=missing.png>', "$\\frac{$ &amp; 猫", "w" * 300 + "\x01"]
MODEL = "<i>m&lt;"
PROBE = """<!doctype html><meta charset="utf-8">
<iframe src="r.html" width="1200"></iframe><iframe src="r.html" width="400"></iframe><pre></pre>
<script>
onload = () => document.querySelector("pre").textContent = JSON.stringify([frames[0], frames[1]].map(frame => {
  const page = frame.document, all = selector => [...page.querySelectorAll(selector)];
  return {
    title: page.title,
    text: page.body.innerText,
    tags: all("*").map(element => element.localName),
    imageWidths: all("img").map(image => image.naturalWidth),
    addresses: all("[src], [href]").map(element => element.getAttribute("src") ?? element.getAttribute("href")),
    linked: all("nav a").map(link => page.querySelector(link.hash + " h2").textContent),
    headings: all("h2").map(heading => heading.textContent),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  };
}));
</script>"""
X, Y = np.random.default_rng(0).random((24, 64)), np.arange(24) % 4


def save_network(shell):
    """Each of these returns the command's data arguments and the minimum number of images in the report."""
    net = dp.Network([64, 4, 4], classes=CLASSES, seed=0)
    net.fit(X, Y, epochs=2, record_layers=True)
    net.save(MODEL)
    shell.save_arrays(x=X, y=np.array(CLASSES)[Y])
    return ["x.npy", "--labels", "y.npy"], 4 + 16  # Cost, errors, weights, the confusion matrix, and the samples.


def save_autoencoder(shell):
    images, shard = X.reshape(24, 8, 8).cumsum(axis=1).cumsum(axis=2).reshape(24, 64), "<script>.npy"
    metadata = {name: [name] if name.startswith("<") else name for name in CLASSES}
    dp.SparseAutoencoder(4, dp.KL(), max_iter=30, metadata=metadata, random_state=0).fit(images).save(MODEL)
    np.save(shard, images)
    return [shard], 7  # Three curves, the firing rates, two weight plots, and the top rows.


def save_tabular_model(shell):
    frame = pd.DataFrame(X[:, :4], columns=CLASSES)
    dp.TabularClassifier(preset="fast", metadata=CLASSES[0], random_state=0).fit(frame, np.array(CLASSES)[Y]).save(
        MODEL
    )
    return [], 3  # Importances, calibration and the confusion matrix.


@pytest.mark.skipif(CHROMIUM is None or os.name != "posix", reason="needs Chromium, and < in a file name")
@pytest.mark.parametrize("save", [save_network, save_autoencoder, save_tabular_model])
def test_page_renders_offline_and_names_stay_text(shell, save):
    data, min_image_count = save(shell)
    assert run(["inspect", MODEL, *data, "--out", "r.html"]) == 0
    Path("probe.html").write_text(PROBE)

    browser = [CHROMIUM, *FLAGS, f"--user-data-dir={Path('profile').resolve()}"]
    command = [*browser, "--dump-dom", Path("probe.html").resolve().as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    wide, narrow = json.loads(unescape(re.search(r"<pre>(.*)</pre>", dom, re.DOTALL)[1]))

    assert wide["title"] == MODEL
    assert all(name in wide["text"] for name in [*CLASSES, MODEL])
    assert not {"script", "i"} & set(wide["tags"])
    assert len(wide["imageWidths"]) >= min_image_count
    assert min(wide["imageWidths"]) > 0
    assert all(address.startswith(("data:", "#")) for address in wide["addresses"])
    assert wide["linked"] == wide["headings"]
    assert (wide["overflow"], narrow["overflow"]) == (0, 0)
