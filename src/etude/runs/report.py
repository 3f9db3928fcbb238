"""report.html: one offline page with the run's curves and its last samples."""

from collections import deque
from importlib.resources import files

from jinja2 import Template

from etude.files import write_text
from etude.runs.folder import RunFolder
from etude.types import Row

SAMPLES_SHOWN = 16
CHARTS = {
    "Accuracy": {"accuracy": "training batch", "eval_accuracy": "held out"},
    "Reward": {"reward": "training batch", "eval_reward": "held out"},
    "Tokens in a completion": {"length": "training batch", "eval_length": "held out"},
    "Share of groups whose rewards differ": {"informative": "training batch"},
}


def write_report(folder: RunFolder) -> None:
    rows = folder.read_metrics()
    page = Template((files("etude.runs") / "report.html.jinja").read_text(encoding="utf-8"), autoescape=True)
    write_text(
        folder.report,
        page.render(
            name=folder.path.name,
            last=rows[-1] if rows else None,
            evaluated=[row for row in rows if "eval_accuracy" in row],
            charts=[
                _chart(title, series, rows, first=index == 0) for index, (title, series) in enumerate(CHARTS.items())
            ],
            samples=deque(folder.samples.rows(), SAMPLES_SHOWN),
        ),
    )


def _chart(title: str, series: dict[str, str], rows: list[Row], first: bool) -> str:
    from plotly.io import to_html

    traces = []
    for key, label in series.items():
        if known := [row for row in rows if row.get(key) is not None]:
            mode = "lines+markers" if key.startswith("eval_") else "lines"
            traces.append({"x": [r["step"] for r in known], "y": [r[key] for r in known], "name": label, "mode": mode})
    layout = {
        "title": {"text": title},
        "xaxis": {"title": {"text": "step"}},
        "legend": {"orientation": "h", "y": 1.12},
        "margin": {"l": 50, "r": 20, "t": 70, "b": 50},
        "height": 320,
    }
    figure, config = {"data": traces, "layout": layout}, {"displayModeBar": False}
    return str(to_html(figure, config, full_html=False, include_plotlyjs=first, validate=False))
