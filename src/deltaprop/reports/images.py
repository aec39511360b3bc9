"""Encode plots and images as data URIs, so that the page is one file."""

import base64
import io
import warnings

import numpy as np
from matplotlib import style
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.image import imsave

from deltaprop.backends.ops import Array
from deltaprop.reports.blocks import Plot

# The browser renders the text, because it has fonts for every script. A fixed salt makes the output deterministic.
_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "deltaprop", "font.size": 9}


def encode_plot(plot: Plot) -> str:
    file = io.BytesIO()
    with style.context(["default", _SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=plot.inches, layout="constrained")
        plot.draw(ax=figure.add_subplot())
        figure.savefig(file, format="svg", dpi=192, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return _format_data_uri("svg+xml", file)


def encode_thumbnail(pixels: Array) -> str:
    file, intensities = io.BytesIO(), np.asarray(Normalize()(pixels.astype(np.float64)))
    imsave(file, intensities, vmin=0, vmax=1, cmap="gray", format="png", origin="upper")
    return _format_data_uri("png", file)


def _format_data_uri(image_type: str, file: io.BytesIO) -> str:
    return f"data:image/{image_type};base64,{base64.b64encode(file.getvalue()).decode()}"
