"""One page for several training runs, or several searches."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from etude.config import Settings, load_as
from etude.config.sources import flatten
from etude.errors import EtudeError
from etude.runs.accuracy import evaluations, figure_text, judged_by, standing
from etude.runs.base_folder import BaseFolder
from etude.runs.comparison import equal_cost, figure_at, gap_text, is_level, who_leads
from etude.runs.folder import RunFolder
from etude.runs.one_reply import one_reply_finding
from etude.runs.pages import Chart, write_page
from etude.runs.pages.traces import AXIS_NAMES, colour, lines
from etude.runs.summary import RECENT_STEPS, measurement, run_state, set_names, setting_text
from etude.types import Row
from etude.utils.secrets import redacted

Metrics = Mapping[str, list[Row]]
"""For each run's name, the rows of its metrics.jsonl."""

OVERLAID = {
    "eval_reward": "Held-out reward",
    "reward": "Training reward",
    "length": "Tokens in a completion",
    "entropy": "Entropy",
    "teacher_kl": "KL divergence from the teacher",
    "staleness": "Staleness of rollouts",
}


def write_overlay(path: Path, folders: Mapping[str, BaseFolder]) -> None:
    trainings = {name: folder for name, folder in folders.items() if isinstance(folder, RunFolder)}
    searches = not trainings
    runs = {name: standing(folder.read_metrics()) for name, folder in folders.items()}
    differences, unit = _differences(folders), "candidate" if searches else "step"
    lengths = sorted({rows[-1]["step"] for rows in runs.values() if rows} - {0})
    shortest = lengths[0] if len(lengths) > 1 else None
    overview = []
    for name, rows in runs.items():
        last = rows[-1] if rows else {"step": 0, "tokens": 0, "seconds": 0}
        progress = {"Candidates": last["step"]} if searches else {"State": run_state(trainings[name], rows)["headline"]}
        cost = {"Tokens": f"{last['tokens']:,}", "Seconds": f"{last['seconds']:,.0f}"}
        overview.append({"Run": name, "Settings that differ": differences[name] or "none"} | progress | cost)
    tables, conclusion = {"Runs": overview}, ""
    findings = [f"{name}: {finding}" for name, rows in runs.items() if (finding := one_reply_finding(rows))]
    if shortest:
        findings.append(
            f"These runs differ in length, from {shortest} to {lengths[-1]} {unit}s, "
            f"so their last figures are not comparable. Compare them at the same {unit}."
        )
    if searches:
        tables["Best success"] = _recent_table(runs, "best_success", 1, shortest, unit)
        axes = {"step": "candidates", "seconds": "seconds"}
        charts = [_chart(f"Success by {name}", runs, "best_success", axis, name) for axis, name in axes.items()]
    else:
        evaluated = [folders[name] for name, rows in runs.items() if any("eval_accuracy" in row for row in rows)]
        if len({folder.manifest()["data"].get("data.eval") for folder in evaluated}) > 1:
            findings.append("These runs have different held-out problems, so their figures measure different things.")
        elif len(evaluated) == len(runs):
            conclusion = _who_leads(runs)
        sets = set_names([row for rows in runs.values() for row in rows])
        tables["Held-out accuracy, with 95% intervals"] = _held_out_table(runs, "eval_", "accuracy")
        if _lacks_accuracy(runs, "eval_"):
            tables["Held-out reward"] = _held_out_table(runs, "eval_", "reward")
        for name in sets:
            for figure in ("accuracy", "reward")[: 1 + _lacks_accuracy(runs, f"eval/{name}/")]:
                tables[f"Held-out {figure} on {name}"] = _held_out_table(runs, f"eval/{name}/", figure)
        tables["Training accuracy"] = _recent_table(runs, "accuracy", RECENT_STEPS, shortest, unit)
        if _lacks_accuracy(runs, ""):
            tables["Training reward"] = _recent_table(runs, "reward", RECENT_STEPS, shortest, unit)
        charts = [
            _chart(f"{kind} accuracy by {name}", runs, key, axis, name)
            for kind, key in (("Held-out", "eval_accuracy"), ("Training", "accuracy"))
            for axis, name in AXIS_NAMES.items()
        ]
        charts += [_chart(f"Held-out accuracy on {name}", runs, f"eval/{name}/accuracy") for name in sets]
        charts += [_chart(title, runs, key) for key, title in OVERLAID.items()]
    values = {"name": f"{len(runs)} runs", "conclusion": conclusion, "findings": findings, "tables": tables}
    write_page(path, "overlay", charts, 420, **values)


def _who_leads(runs: Metrics) -> str:
    """Which run is ahead at equal cost. If the runs are a comparison's, it is which arm."""
    figure = "accuracy" if all(evaluations(rows) for rows in runs.values()) else "reward"
    measured = [evaluations(rows, name=figure) for rows in runs.values()]
    if not all(rows and rows[-1]["step"] for rows in measured) or len({rows[-1].get("judge") for rows in measured}) > 1:
        return ""
    # What a run has trained since its last evaluation has not been measured.
    runs = {name: rows[: rows.index(evaluations(rows, name=figure)[-1]) + 1] for name, rows in runs.items()}
    arms = defaultdict[str, dict[str, list[Row]]](dict)
    for name, rows in runs.items():
        arm, seed = match.groups() if (match := re.fullmatch(r"(.+)/seed-(\d+)", name)) else (name, name)
        arms[arm][seed] = rows
    if len({tuple(sorted(seeds)) for seeds in arms.values()}) == 1:
        return who_leads({arm: [seeds[seed] for seed in sorted(seeds)] for arm, seeds in arms.items()}, figure)
    axis, cost, spent = equal_cost(list(runs.values()))
    values = {name: float(figure_at(rows, axis, cost, figure)) for name, rows in runs.items()}
    leader, second, *_ = sorted(values, key=lambda name: -values[name])
    if is_level(figure, gap := values[leader] - values[second]):
        return f"At equal cost ({spent}), '{leader}' and '{second}' are level."
    margin = None if figure == "reward" else math.hypot(*(_reach(runs[name], axis, cost) for name in (leader, second)))
    noise = "but single runs cannot tell that from noise"
    if margin is not None:
        beyond = "beyond the held-out problems' noise, though other seeds might differ"
        noise = f"which is {beyond if gap > margin else 'within noise'}"
    return f"At equal cost ({spent}), '{leader}' is ahead of '{second}' by {gap_text(figure, gap, margin)}, {noise}."


def _reach(rows: list[Row], axis: str, cost: float) -> float:
    """Half the interval of the held-out accuracy that was measured nearest to this cost."""
    low, high = min(evaluations(rows), key=lambda row: abs(row[axis] - cost)).get("eval_pass@1_interval", (0, 1))
    return float(high - low) / 2


def _chart(title: str, runs: Metrics, key: str, axis: str = "step", axis_name: str = "steps") -> Chart:
    traces = [
        trace | {"line": {"color": colour(number)}}
        for number, (name, rows) in enumerate(runs.items())
        for trace in lines({key: name}, rows, axis)
    ]
    return Chart(title, axis_name, traces, shares=key.endswith(("accuracy", "success")))


def _lacks_accuracy(runs: Metrics, prefix: str) -> bool:
    return any(evaluations(rows, prefix, "reward") and not evaluations(rows, prefix) for rows in runs.values())


def _held_out_table(runs: Metrics, prefix: str, figure: str) -> list[Row]:
    """Each run's first and latest figure and, if they end at different steps, that of the last step in common."""
    evaluated = {name: {row["step"]: row for row in evaluations(rows, prefix, figure)} for name, rows in runs.items()}
    trained = [set(steps) for steps in evaluated.values() if max(steps, default=0)]
    shared = max(set.intersection(*trained), default=0) if len(set(map(max, trained))) > 1 else None
    table = []
    for name, by_step in evaluated.items():
        texts = {
            step: measurement(row, prefix, figure) + judged_by(row, prefix) * (figure == "accuracy")
            for step, row in by_step.items()
        }
        missing = f"no {figure}" if evaluations(runs[name], prefix, "reward") else "not evaluated"
        row = {"Run": name, "First": texts[min(texts)] if len(texts) > 1 else ""}
        if shared is not None:
            row["At the same step"] = texts.get(shared, "") if shared else "none in common"
        table.append(row | {"Latest": texts[max(texts)] if texts else missing})
    return table if any(evaluated.values()) else []


def _recent_table(runs: Metrics, key: str, window: int, shortest: int | None, unit: str) -> list[Row]:
    def mean(rows: list[Row]) -> str:
        if not (recent := [row for row in rows if row.get(key) is not None][-window:]):
            return ""
        first, last = recent[0]["step"], recent[-1]["step"]
        span = f"at {unit} {last}" if first == last else f"over {unit}s {first} to {last}"
        judged = judged_by(recent[-1]) * (key == "accuracy")
        return f"{figure_text(key, statistics.fmean(row[key] for row in recent))} {span}{judged}"

    table = [
        {"Run": name}
        | ({f"At the same {unit}": mean([row for row in rows if row["step"] <= shortest])} if shortest else {})
        | {"Latest": mean(rows)}
        for name, rows in runs.items()
    ]
    return table if any(row["Latest"] for row in table) else []


def _differences(folders: Mapping[str, BaseFolder]) -> dict[str, str]:
    """For each run, its values of the settings on which the runs do not all agree."""
    settings = {name: redacted(_settings(folder)) for name, folder in folders.items()}
    keys = dict.fromkeys(key for values in settings.values() for key in values if key != "out")
    texts = {
        name: {key: "(unset)" if values.get(key) in (None, []) else setting_text(values[key]) for key in keys}
        for name, values in settings.items()
    }
    differing = [key for key in keys if len({text[key] for text in texts.values()}) > 1]
    # Data from Python, or a file that was edited, has one name for different rows.
    for key in ("data.train", "data.eval"):
        digests = {name: folder.manifest()["data"].get(key, "") for name, folder in folders.items()}
        if key in keys and key not in differing and len(set(digests.values())) > 1:
            differing.append(key)
            for name, digest in digests.items():
                texts[name][key] += f" (digest {digest[:8]})"
    return {name: "\n".join(f"{key} = {text[key]}" for key in differing) for name, text in texts.items()}


def _settings(folder: BaseFolder) -> Settings:
    """A run's settings with defaults filled in, so that one which it does not store is no difference."""
    settings: Settings = folder.manifest()["settings"]
    with suppress(EtudeError):
        return flatten(load_as(folder.SCHEMA, settings).model_dump())
    return settings
