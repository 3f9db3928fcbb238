"""Offline pages: templates, and plotly's charts."""

import html
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from etude.types import Row
from etude.utils.files import write_text
from etude.utils.secrets import scrubbed

# A page is written again after so many seconds, or less often if that would take over this share of the time.
REFRESH_SECONDS = 20
REFRESH_SHARE = 0.02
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
    return html.escape(text, quote=False)


def write_page(path: Path, kind: str, charts: Sequence[Chart], height: int = 320, **values: Any) -> None:
    from plotly.io import to_html

    drawn: list[str] = []
    for chart in (chart for chart in charts if chart.traces):
        is_map = chart.traces[0].get("type") == "heatmap"
        axis = {"type": "category" if is_map else "linear", "automargin": True, "showgrid": not is_map}
        layout = {
            "title": {"text": plain(chart.title), "font": {"size": 15}},
            "xaxis": axis | {"title": {"text": chart.axis}},
            "yaxis": axis | {"title": {"text": chart.upright}} | (SHARES if chart.shares else {}),
            "legend": {"orientation": "h", "yanchor": "top", "y": -0.32},
            "showlegend": not is_map,
            "margin": {"l": 50, "r": 20, "t": 50, "b": 50},
            "height": height,
        }
        data = [trace | {"name": plain(trace["name"])} for trace in chart.traces]
        figure, config = {"data": data, "layout": layout}, {"displayModeBar": False}
        drawn.append(to_html(figure, config, full_html=False, include_plotlyjs=not drawn, validate=False))
    templates = Environment(loader=PackageLoader("etude.runs", "pages"), autoescape=True, finalize=_without_secrets)
    page = templates.get_template(f"{kind}.html.jinja")
    written = f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S %Z}"
    write_text(path, page.render({"name": path.parent.name, "charts": drawn, "written": written} | values))


def _without_secrets(value: Any) -> Any:
    """A value with any known secret hidden. Markup, such as a chart's script, is left whole."""
    return scrubbed(value) if type(value) is str else value


class Refresher:
    """Keeps a page current while its run goes on."""

    def __init__(self, write: Callable[[], None]) -> None:
        self._write = write
        self._due = time.monotonic() + REFRESH_SECONDS

    def __call__(self) -> None:
        if (started := time.monotonic()) >= self._due:
            self._write()
            self._due = started + max(REFRESH_SECONDS, (time.monotonic() - started) / REFRESH_SHARE)
