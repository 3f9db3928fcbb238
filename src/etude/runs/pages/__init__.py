"""Offline pages: templates, and plotly's charts."""

import html
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from textwrap import wrap
from typing import Any

from jinja2 import Environment, PackageLoader
from markupsafe import Markup

from etude.images import readable
from etude.images.text import MARK
from etude.types import Row
from etude.utils.files import write_text
from etude.utils.secrets import scrubbed

# A page is written again after so many seconds, or less often if that would take over this share of the time.
REFRESH_SECONDS = 20
REFRESH_SHARE = 0.02
# Longer titles and names of lines are wrapped, since plotly would cut them off on a phone.
TITLE_CHARS, LEGEND_CHARS = 42, 42
SHARES = {"tickformat": ".0%", "range": [-0.03, 1.03]}


@dataclass(frozen=True)
class Chart:
    title: str
    axis: str
    traces: list[Row]
    upright: str = ""
    """What the y axis shows."""
    shares: bool = False
    """Whether the values are shares, from 0 to 1."""


def plain(text: str) -> str:
    """Escape text for plotly, which reads HTML tags in a title, a name or a label."""
    return html.escape(readable(text), quote=False)


def pictured(text: object, data_url: Callable[[str], str | None]) -> Markup:
    """A text as HTML, with a picture for each mark whose digest `data_url` knows."""
    pieces = MARK.split(scrubbed(str(text)))
    for place in range(1, len(pieces), 2):
        url = data_url(pieces[place])
        pieces[place] = Markup('<img class="thumbnail" alt="[image]" src="{}">').format(url) if url else "[image]"
    return Markup().join(pieces)


def write_page(path: Path, kind: str, charts: Sequence[Chart], height: int = 320, **values: Any) -> None:
    from plotly.io import to_html

    drawn: list[str] = []
    for chart in (chart for chart in charts if chart.traces):
        is_map = chart.traces[0].get("type") == "heatmap"
        axis = {"type": "category" if is_map else "linear", "automargin": True, "showgrid": not is_map}
        # plotly would draw a constant, such as a rate of 1e-5, on a scale from -1 to 1.
        is_constant = not is_map and len({value for trace in chart.traces for value in trace["y"]}) == 1
        scale = SHARES if chart.shares else _scale_of(chart.traces[0]["y"][0]) if is_constant else {}
        layout = {
            "title": {"text": "<br>".join(map(plain, wrap(chart.title, TITLE_CHARS))), "font": {"size": 15}},
            "xaxis": axis | {"title": {"text": chart.axis}},
            "yaxis": axis | {"title": {"text": chart.upright}} | scale,
            "legend": {"orientation": "h", "yanchor": "top", "y": -0.32},
            "showlegend": not is_map,
            "margin": {"l": 50, "r": 20, "t": 50, "b": 50},
            "height": height,
        }
        data = [trace | {"name": "<br>".join(map(plain, wrap(trace["name"], LEGEND_CHARS)))} for trace in chart.traces]
        figure, config = {"data": data, "layout": layout}, {"displayModeBar": False}
        drawn.append(to_html(figure, config, full_html=False, include_plotlyjs=not drawn, validate=False))
    templates = Environment(loader=PackageLoader("etude.runs", "pages"), autoescape=True, finalize=_for_readers)
    page = templates.get_template(f"{kind}.html.jinja")
    written = f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S %Z}"
    write_text(path, page.render({"name": path.parent.name, "charts": drawn, "written": written} | values))


def _scale_of(constant: float | None) -> Row:
    return {"range": sorted([0, 2 * constant])} if constant else {}


def _for_readers(value: Any) -> Any:
    """A value with any known secret hidden, and no image's mark. Markup, such as a chart's script, is left whole."""
    return readable(scrubbed(value)) if isinstance(value, str) and not isinstance(value, Markup) else value


class Refresher:
    """Keeps a page current while its run goes on."""

    def __init__(self, write: Callable[[], None]) -> None:
        self._write = write
        self._due = time.monotonic() + REFRESH_SECONDS

    def __call__(self) -> None:
        if (started := time.monotonic()) >= self._due:
            self._write()
            self._due = started + max(REFRESH_SECONDS, (time.monotonic() - started) / REFRESH_SHARE)
