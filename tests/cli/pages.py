"""Parse the HTML report."""

import re
from html import unescape
from pathlib import Path


def read_sections(path):
    """Return each section's HTML, by its title."""
    return dict(re.findall(r"<h2>(.*?)</h2>(.*?)</section>", Path(path).read_text("utf-8"), re.DOTALL))


def run_inspect(shell, arguments):
    shell.expect_success(f"inspect m {arguments} --out r.html")
    return read_sections("r.html")


def parse_rows(html):
    lines = (re.findall(r"<td>(.*?)</td>", line) for line in html.split("<tr>"))
    return [[*map(unescape, cells)] for cells in lines if cells]
