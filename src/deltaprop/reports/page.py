"""Render sections as one HTML page without scripts or external resources. All text is escaped here."""

import math
import os
from collections.abc import Sequence
from html import escape
from itertools import starmap

from deltaprop.display import DisplayTable
from deltaprop.files.atomic import open_atomic
from deltaprop.reports.blocks import Block, FeatureCard, Plot, Section, Thumbnail
from deltaprop.reports.images import encode_plot, encode_thumbnail

_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: white; overflow-wrap: anywhere;
       max-width: 66rem; margin: 2rem auto; padding: 0 1rem }
h1, p { margin: 0 0 .4rem }
h2 { margin: 2.2rem 0 1rem; padding-bottom: .2rem; border-bottom: 1px solid #d0d7de }
nav { display: flex; flex-wrap: wrap; gap: 0 1.2rem }
a { color: #1b62a5 }
.blocks { display: flex; flex-wrap: wrap; align-items: flex-start; gap: 1rem 2rem }
.blocks > * { max-width: 100%; margin: 0 }
.blocks > p, .gallery { width: 100% }
.table { overflow-x: auto }
table { border-collapse: collapse; margin-bottom: .5rem; font-variant-numeric: tabular-nums }
th, td { padding: .15rem .6rem; max-width: 16rem; text-align: right; overflow-wrap: break-word;
         border-bottom: 1px solid #e6eaee }
.gallery { display: grid; grid-template-columns: repeat(auto-fill, minmax(7rem, 1fr)); gap: 1rem }
figure { margin: 0; font-size: 13px; line-height: 1.3 }
figure img { width: 100%; max-height: 12rem; object-fit: contain; image-rendering: pixelated }
.feature { display: flex; flex-wrap: wrap; gap: .4rem 1.5rem; box-sizing: border-box; width: 100%; padding: .8rem 1rem;
           border: 1px solid #d0d7de; border-radius: 6px; font-size: 13px }
.feature h3 { width: 100%; margin: 0; font-size: 15px }
.feature table { width: 10rem; table-layout: fixed }
.feature td { padding: 0 }
.feature td + td { width: 3rem }
.feature tr:first-child { display: none }
.contexts { flex: 1 1 26rem }
.contexts p { display: flex; gap: .8rem; margin: 0 0 .2rem }
.contexts b { flex: 0 0 3rem; text-align: right }
.contexts bdi { white-space: pre-wrap }
.contexts span:hover { outline: 1px solid #1c2128 }
.histogram { width: 10rem }
.histogram div { display: flex; align-items: flex-end; gap: 1px; height: 7rem; border-bottom: 1px solid #1c2128 }
.histogram i { flex: 1; background: #f59e0b }
.histogram figcaption { display: flex; justify-content: space-between }
"""


def write_page(path: str | os.PathLike[str], title: str, subtitle: str, sections: Sequence[Section]) -> None:
    links = "".join(f'<a href="#section-{n}">{escape(section.title)}</a>' for n, section in enumerate(sections))
    body = "\n".join(_render_section(n, section) for n, section in enumerate(sections))
    html = f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{escape(title)}</title>
<style>{_STYLE}</style>
</head>
<body>
<header><h1>{escape(title)}</h1><p>{escape(subtitle)}</p><nav>{links}</nav></header>
{body}
</body>
</html>
"""
    with open_atomic(path) as file:
        file.write(html.encode(errors="backslashreplace"))  # A file name need not be valid Unicode.


def _render_section(index: int, section: Section) -> str:
    heading, blocks = f"<h2>{escape(section.title)}</h2>", "\n".join(map(_render_block, section.blocks))
    return f'<section id="section-{index}">{heading}<div class="blocks">\n{blocks}\n</div></section>'


def _render_block(block: Block) -> str:
    match block:
        case str():
            return f"<p>{escape(block)}</p>"
        case DisplayTable():
            return f'<div class="table">{block.html()}</div>'
        case Plot():
            return f'<img alt="{escape(block.alt_text)}" src="{encode_plot(block)}">'
        case FeatureCard():
            return _render_feature(block)
        case list():
            return f'<div class="gallery">{"".join(map(_render_thumbnail, block))}</div>'


def _render_feature(card: FeatureCard) -> str:
    def render_token(text: str, activation: float) -> str:
        if not activation:
            return escape(text)
        color = f"rgb(245 158 11 / {activation / card.max_activation:.2f})"
        return f'<span title="{activation:.3g}" style="background: {color}">{escape(text)}</span>'

    contexts = "".join(
        f'<p><b title="{escape(label)}">{max(value for _, value in spans):.3g}</b>'
        f"<bdi>{''.join(starmap(render_token, spans))}</bdi></p>"
        for label, spans in card.contexts
    )
    max_height = math.log1p(max(card.histogram, default=1))
    bars = "".join(
        f'<i title="{count:,}" style="height: {math.log1p(count) / max_height:.0%}"></i>' for count in card.histogram
    )
    histogram = (
        f'<figure class="histogram"><p><b>Activations</b> (log count)</p><div>{bars}</div>'
        f"<figcaption><span>0</span><span>{card.max_activation:.3g}</span></figcaption></figure>"
    )
    tables = "".join(map(_render_block, card.tables))
    body = f'<div class="contexts">{contexts}</div>{histogram * bool(bars)}{tables}'
    return f'<article class="feature"><h3>{escape(card.title)}</h3>{body}</article>'


def _render_thumbnail(thumbnail: Thumbnail) -> str:
    uri, caption = encode_thumbnail(thumbnail.pixels), "<br>".join(map(escape, thumbnail.caption))
    return f'<figure><img alt="" src="{uri}"><figcaption>{caption}</figcaption></figure>'
