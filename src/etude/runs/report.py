"""report.html: one offline page for a run, or for a comparison."""

import html
import re
from collections import deque
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from etude.files import write_text
from etude.runs.comparison import AXES, Curves, comparison_legend, comparison_rows, mean_curve
from etude.runs.folder import RunFolder
from etude.runs.transcripts import at_step, prompt_text, reward_text
from etude.types import Row

SAMPLES_SHOWN = 16
HEAT_MAPS = 4
PERIODS = 20
CHARTS = {
    "Accuracy": {"accuracy": "training batch", "eval_accuracy": "held out"},
    "Reward": {"reward": "training batch", "eval_reward": "held out"},
    "Tokens in a completion": {"length": "training batch", "eval_length": "held out"},
    "Share of groups whose rewards differ": {"informative": "training batch"},
    "The actor's gradient norm": {"grad_norm": "before clipping"},
    "Share of tokens spent": {"allocation/spent": "in the step", "allocation/spent_so_far": "so far"},
    "The allocator's predictor": {"predictor/skill": "skill", "predictor/calibration_error": "calibration error"},
}

Chart = tuple[str, str, list[Row]]
"""A title, what the x axis shows, and plotly's traces."""


def write_report(folder: RunFolder) -> None:
    rows = folder.read_metrics()
    by_role = {key: key.split("/")[1] for row in rows[-1:] for key in row if re.fullmatch("role/[^/]+/reward", key)}
    charts = CHARTS | {"Reward by role": by_role}
    write_page(
        folder.report,
        "run",
        [(title, "step", traces) for title, series in charts.items() if (traces := _lines(series, rows))]
        + _heat_maps(folder),
        episodes=at_step(folder.transcripts.rows(), None),
        prompt_text=prompt_text,
        reward_text=reward_text,
        last=rows[-1] if rows else None,
        evaluated=[row for row in rows if "eval_accuracy" in row],
        samples=deque(folder.samples.rows(), SAMPLES_SHOWN),
    )


def write_comparison(path: Path, result: Row, curves: Curves) -> None:
    charts = [(f"Held-out accuracy by {axis}", axis, _bands(curves, axis)) for axis in AXES]
    write_page(path, "comparison", charts, height=460, rows=comparison_rows(result), legend=comparison_legend(result))


def _lines(series: dict[str, str], rows: list[Row]) -> list[Row]:
    traces = []
    for key, label in series.items():
        if known := [row for row in rows if row.get(key) is not None]:
            mode = "lines+markers" if key.startswith("eval_") else "lines"
            traces.append({"x": [r["step"] for r in known], "y": [r[key] for r in known], "name": label, "mode": mode})
    return traces


def _heat_maps(folder: RunFolder) -> list[Chart]:
    """What a curriculum drew, by the column that the settings name and by others that sort the problems."""
    settings = folder.settings()
    if settings.get("curriculum.use", "uniform") == "uniform":
        return []
    choices, named = folder.read_choices(PERIODS), settings["curriculum.column"]
    charts: list[Chart] = []
    for column in sorted(choices.columns(), key=lambda column: column != named):
        timeline = choices.timeline(column)
        if len(charts) < HEAT_MAPS and len(timeline.values) > 1 and (column == named or not timeline.grouped):
            values = [html.escape(value, quote=False) for value in timeline.values]
            heat = {"type": "heatmap", "name": "share", "x": timeline.periods, "y": values, "z": timeline.shares}
            charts.append((f"Problems drawn, by {column}", "steps", [heat | {"colorscale": "Viridis"}]))
    return charts


def _bands(curves: Curves, axis: str) -> list[Row]:
    """Each arm's mean, over its interval."""
    from plotly.colors import qualitative

    traces = []
    for number, (name, runs) in enumerate(curves.items()):
        colour = qualitative.D3[number % len(qualitative.D3)]
        places, points = mean_curve(runs, axis)
        low, middle, high = (
            [min(1, max(0, point["mean"] + side * (point["margin"] or 0))) for point in points] for side in (-1, 0, 1)
        )
        line = {"name": name, "legendgroup": str(number), "mode": "lines"}
        band = {"fill": "toself", "fillcolor": colour, "opacity": 0.12, "showlegend": False, "hoverinfo": "skip"}
        traces.append(line | band | {"x": places + places[::-1], "y": low + high[::-1], "line": {"width": 0}})
        traces.append(line | {"x": places, "y": middle, "line": {"color": colour}})
    return traces


def write_page(path: Path, kind: str, charts: list[Chart], height: int = 320, **values: Any) -> None:
    from plotly.io import to_html

    drawn: list[str] = []
    for title, axis, traces in charts:
        kind_of_axis = "category" if traces[0].get("type") == "heatmap" else "linear"
        layout = {
            "title": {"text": html.escape(title, quote=False)},
            "xaxis": {"title": {"text": axis}, "type": kind_of_axis, "automargin": True},
            "yaxis": {"type": kind_of_axis, "automargin": True},
            "legend": {"orientation": "h", "yanchor": "top", "y": -0.25},
            "margin": {"l": 50, "r": 20, "t": 50, "b": 50},
            "height": height,
        }
        # Plotly reads tags in a name.
        data = [trace | {"name": html.escape(trace["name"], quote=False)} for trace in traces]
        figure, config = {"data": data, "layout": layout}, {"displayModeBar": False}
        drawn.append(to_html(figure, config, full_html=False, include_plotlyjs=not drawn, validate=False))
    page = Environment(loader=PackageLoader("etude.runs", "pages"), autoescape=True).get_template(f"{kind}.html.jinja")
    write_text(path, page.render(name=path.parent.name, charts=drawn, **values))
