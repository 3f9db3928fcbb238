"""The pages of a training run and of a comparison."""

import math
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from etude.config import Settings
from etude.runs import roles, summary
from etude.runs.accuracy import evaluations, standing
from etude.runs.before_after import before_after
from etude.runs.comparison import Curves, comparison_legend, comparison_rows, figure_of, mean_curve, one_reply_findings
from etude.runs.conclusion import conclude
from etude.runs.events import IMITATED, safeguards_summary
from etude.runs.examples import examples
from etude.runs.folder import RunFolder
from etude.runs.pages import Chart, pictured, plain, write_page
from etude.runs.pages.traces import AXIS_NAMES, colour, lines
from etude.runs.suspects import by_reason
from etude.runs.transcripts import at_step, outcome_text, prompt_text, reward_text
from etude.types import Row

HEAT_MAPS = 4
MAX_PARTS = 20
PERIODS = 20
SHOWN_SUSPECTS = 8
ACCURACY = {"accuracy": "training batch", "eval_accuracy": "held out"}
IMITATION_LOSSES = {"loss": "training batch", "imitation/check_loss": "rows kept back", "eval_loss": "held out"}
SHARES = {
    "Groups": {"informative": "rewards differ", "all_wrong": "all wrong", "all_right": "all right"},
    "Problems that the curriculum chose": {
        "curriculum/chosen": "of the batch",
        "curriculum/even_teach": "even draws that teach",
    },
    "Completions that were cut off": {"truncated": "training batch", "eval_truncated": "held out"},
    "Tokens spent, of a full batch's": {
        "allocation/spent": "in the step",
        "allocation/spent_so_far": "so far",
    },
}
FIGURES = {
    "Reward": {"reward": "training batch", "eval_reward": "held out"},
    "Tokens in a completion": {"length": "training batch", "eval_length": "held out"},
    "Replies in an episode": {"replies": "training batch"},
    "Episodes that were left out": {f"failed/{kind}": kind for kind in ("raised", "hung", "context")},
    "Entropy": {"entropy": "of sampled tokens"},
    "Learning rate": {"lr": "of the update"},
    "How far an update moved its rollouts": {"moved": "nats, to first order"},
    "The actor's gradient norm": {"grad_norm": "before clipping"},
    "KL divergence from the teacher": {"teacher_kl": "of sampled tokens"},
    "Staleness of rollouts": {"staleness": "updates since they were sampled"},
    "The predictor of rewards": {"predictor/skill": "skill", "predictor/calibration_error": "calibration error"},
}


def write_report(folder: RunFolder, path: Path | None = None) -> None:
    rows = standing(folder.read_metrics())
    status, manifest = summary.run_state(folder, rows), folder.manifest()
    write_page(
        path or folder.report,
        "run",
        _curves(rows, manifest["settings"]) + _heat_maps(folder),
        name=folder.path.name,
        status=status,
        facts=summary.facts(folder, rows),
        # A warm start is judged by the run that follows it.
        conclusion=None if manifest.get("is_warm_start") else conclude(folder),
        result=summary.result_text(rows, status["step"]),
        sets=summary.set_table(rows),
        sources=summary.source_table(rows),
        recent_steps=summary.RECENT_STEPS,
        roles=roles.role_table(rows),
        warnings=manifest["warnings"],
        before_after=before_after(folder, rows),
        pictured=partial(pictured, data_url=folder.thumbnails.data_url),
        safeguards=safeguards_summary(rows),
        episodes=at_step(folder.transcripts.rows(), None),
        prompt_text=prompt_text,
        reward_text=reward_text,
        outcome_text=outcome_text,
        last=rows[-1] if rows else {},
        savings=summary.savings(rows),
        suspects=by_reason(folder.suspects.rows()),
        shown_suspects=SHOWN_SUSPECTS,
        examples=examples(folder, has_accuracy=any(evaluations(rows, p) for p in ("", "eval_"))),
    )


def write_comparison(path: Path, result: Row, curves: Curves) -> None:
    figure = figure_of(result)
    charts = [
        Chart(f"Held-out {figure} by {name}", name, _bands(curves, axis, figure), shares=figure == "accuracy")
        for axis, name in AXIS_NAMES.items()
    ]
    findings = one_reply_findings(result)
    write_page(
        path,
        "comparison",
        charts,
        height=460,
        rows=comparison_rows(result),
        findings=findings,
        conclusion=result["conclusion"],
        legend=comparison_legend(result),
    )


def _curves(rows: list[Row], settings: Settings) -> list[Chart]:
    titles, labels = roles.team_titles(settings), roles.team_labels(settings)

    def chart(title: str, series: dict[str, str], shares: bool = False, axis: str = "step") -> Chart:
        named = {key: labels.get(key, label) for key, label in series.items()}
        return Chart(titles.get(title, title), AXIS_NAMES[axis], lines(named, rows, axis), shares=shares)

    accuracy = titles.get("Accuracy", "Accuracy") + "".join(f" ({row['judge']})" for row in rows[-1:] if "judge" in row)
    charts = [chart(f"{accuracy} by {name}", ACCURACY, True, axis) for axis, name in AXIS_NAMES.items()]
    charts += _by_name("held-out set", "eval", summary.set_names(rows), rows, "accuracy", "reward")
    shared = summary.with_every_share(rows)
    charts += _by_name("source", "source", summary.source_names(rows), shared, "share", "accuracy", "reward")
    for name, (_, title, form) in roles.ROLE_FIGURES.items():
        charts.append(chart(title, _of_roles(rows, name), shares=form.endswith("%")))
    charts += [chart(title, series, shares=True) for title, series in SHARES.items()]
    figures = {"Reward": FIGURES["Reward"], "Each reward, and other logged figures": _parts(rows, "reward")}
    figures |= {"Each reward, held out": _parts(rows, "eval_reward")} | FIGURES
    for title, name in (("Learning rate", "lr"), ("The actor's gradient norm", "grad_norm")):
        figures[title] = _of_roles(rows, name) or figures[title]
    imitated = [row if IMITATED in row else row | {"loss": None} for row in rows]
    charts.append(Chart("The loss of imitation, in nats a token", "steps", lines(IMITATION_LOSSES, imitated)))
    return charts + [chart(title, series) for title, series in figures.items()]


def _of_roles(rows: list[Row], name: str) -> dict[str, str]:
    """The role of each metric of this name that a role, or a role's own policy, has."""
    return {key: match[1] for row in rows[-1:] for key in row if (match := re.fullmatch(f"role/(.+)/{name}", key))}


def _by_name(kind: str, prefix: str, names: list[str], rows: list[Row], *keys: str) -> Iterator[Chart]:
    """A chart of each key, with a line for each held-out set or source."""
    for key in keys:
        traces = lines({f"{prefix}/{name}/{key}": name for name in names}, rows)
        yield Chart(f"{key.capitalize()} by {kind}", "steps", traces, shares=key != "reward")


def _parts(rows: list[Row], total: str) -> dict[str, str]:
    logged = {key: None for row in rows for key in row if key.startswith(f"{total}/") and row[key] != row.get(total)}
    return {key: key.removeprefix(f"{total}/") for key in islice(logged, MAX_PARTS)}


def _heat_maps(folder: RunFolder) -> list[Chart]:
    """What a curriculum drew, by the column that the settings name and by others that sort the problems."""
    settings = folder.settings()
    if settings["curriculum.use"] == "uniform":
        return []
    choices, named = folder.read_choices(PERIODS), settings["curriculum.column"]
    charts: list[Chart] = []
    for column in sorted(choices.columns(), key=lambda column: column != named):
        timeline = choices.timeline(column)
        if len(charts) < HEAT_MAPS and len(timeline.values) > 1 and (column == named or not timeline.grouped):
            heat: Row = {"x": timeline.periods, "y": list(map(plain, timeline.values)), "z": timeline.shares}
            heat |= {"type": "heatmap", "name": "share", "colorscale": "Viridis", "colorbar": {"tickformat": ".0%"}}
            charts.append(Chart(f"Problems drawn, by {column}", "steps", [heat]))
    return charts


def _bands(curves: Curves, axis: str, figure: str) -> list[Row]:
    """Each arm's mean, over its interval."""
    traces = []
    least, most = (0, 1) if figure == "accuracy" else (-math.inf, math.inf)
    for number, (name, runs) in enumerate(curves.items()):
        shade = colour(number)
        places, points = mean_curve(runs, axis, figure)
        low, middle, high = (
            [min(most, max(least, p["mean"] + side * (p["margin"] or 0))) for p in points] for side in (-1, 0, 1)
        )
        line = {"name": name, "legendgroup": str(number), "mode": "lines"}
        band = {"fill": "toself", "fillcolor": shade, "opacity": 0.12, "showlegend": False, "hoverinfo": "skip"}
        traces.append(line | band | {"x": places + places[::-1], "y": low + high[::-1], "line": {"width": 0}})
        traces.append(line | {"x": places, "y": middle, "line": {"color": shade}})
    return traces
