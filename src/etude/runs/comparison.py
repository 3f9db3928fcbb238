"""The figures of a comparison: means over seeds with 95% t intervals, and differences paired by seed."""

import statistics
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from etude.errors import EtudeError
from etude.runs.accuracy import evaluations, judged_by, reward_means, standing
from etude.runs.events import IMITATED
from etude.runs.one_reply import one_reply_finding
from etude.runs.pages.traces import AXIS_NAMES
from etude.runs.tables import text_table
from etude.types import Row
from etude.utils.console import printable

Curves = dict[str, list[list[Row]]]
"""For each arm and seed, the rows of metrics.jsonl."""

TIE = 1e-9
AXES = ("step", "tokens", "seconds")
LEGEND = """\
Held-out {figure}{unit}, {seeds}. Differences are from the first arm, paired by seed.
Equal tokens are {tokens:,}, the fewest that any run generated; {figure} there is interpolated between evaluations.
'Matches at' is the step at which the arm's mean {figure} first reached the first arm's final one."""


def estimate(values: Sequence[float]) -> Row:
    """The values' mean, and the margin of its 95% t interval, which is None for a single value."""
    from scipy.special import stdtrit

    count = len(values)
    margin = float(stdtrit(count - 1, 0.975)) * statistics.stdev(values) / count**0.5 if count > 1 else None
    return {"mean": statistics.fmean(values), "margin": margin, "values": list(values)}


def figure_at(rows: list[Row], axis: str, places: Any, figure: str) -> Any:
    evaluated = evaluations(standing(rows), name=figure)
    return np.interp(places, [row[axis] for row in evaluated], [row[f"eval_{figure}"] for row in evaluated])


def mean_curve(runs: list[list[Row]], axis: str, figure: str = "accuracy") -> tuple[list[float], list[Row]]:
    """A held-out figure over seeds, at the evaluations of the run that ends first on this axis."""
    shortest = min(runs, key=lambda rows: rows[-1][axis])
    places = [row[axis] for row in evaluations(standing(shortest), name=figure)]
    columns = np.transpose([figure_at(rows, axis, places, figure) for rows in runs]).tolist()
    return places, list(map(estimate, columns))


def figure_of(result: Row) -> str:
    """What a comparison goes by: accuracy if every run has one, or else reward."""
    return "reward" if result["arms"][0]["accuracy"] is None else "accuracy"


def summarise(curves: Curves, seeds: list[int]) -> Row:
    lasts = [(name, rows[-1]) for name, runs in curves.items() for rows in runs]
    figure = "reward" if any(last["eval_accuracy"] is None for _, last in lasts) else "accuracy"
    if unscored := [name for name, last in lasts if last[f"eval_{figure}"] is None]:
        raise EtudeError(f"No held-out reply of the arm '{unscored[0]}' was scored, so there is nothing to compare.")
    equal = min(last["tokens"] for _, last in lasts)
    arms: list[Row] = []
    for name, runs in curves.items():
        arm: Row = {"name": name, "accuracy": None} | {
            figure: estimate([rows[-1][f"eval_{figure}"] for rows in runs]),
            f"equal_tokens_{figure}": estimate([float(figure_at(rows, "tokens", equal, figure)) for rows in runs]),
        }
        arm |= {axis: estimate([rows[-1][axis] for rows in runs]) for axis in AXES}
        arms.append(arm)
        for key in (figure, f"equal_tokens_{figure}"):
            gaps = np.subtract(arm[key]["values"], arms[0][key]["values"]).tolist()
            arm[f"{key}_difference"] = None if arm is arms[0] else estimate(gaps)
        target, curve = arms[0][figure]["mean"] - 1e-9, zip(*mean_curve(runs, "step", figure), strict=True)
        arm["step_to_match"] = next((step for step, point in curve if point["mean"] >= target), None)
        if alike := [seed for seed, rows in zip(seeds, runs, strict=True) if one_reply_finding(rows)]:
            arm["one_reply_seeds"] = alike
        if figure == "reward":
            parts = [reward_means(rows[-1], "eval_") for rows in runs]
            common = [key for key in parts[0] if all(key in means for means in parts)]
            arm["rewards"] = {key: estimate([means[key] for means in parts]) for key in common}
    judges = sorted({last["judge"] for _, last in lasts if "judge" in last and figure == "accuracy"})
    result = {"seeds": seeds, "equal_tokens": equal, "arms": arms, "conclusion": who_leads(curves, figure)}
    return result | ({"judge": " or ".join(judges)} if judges else {})


def equal_cost(runs: list[list[Row]]) -> tuple[str, float, str]:
    """The axis on which these runs' costs compare, the most that all of them spent, and that in words."""
    # Imitation generates no tokens, and so would seem to cost nothing.
    axis = "seconds" if any(IMITATED in row for rows in runs for row in rows) else "tokens"
    cost = min(rows[-1][axis] for rows in runs)
    return axis, cost, f"{cost:,.0f} {AXIS_NAMES[axis]}"


def is_level(figure: str, gap: float) -> bool:
    """Whether a gap is too small to be shown."""
    return gap < (0.0005 if figure == "accuracy" else TIE)


def gap_text(figure: str, gap: float, margin: float | None) -> str:
    if figure == "accuracy":
        return f"{_text({'mean': gap, 'margin': margin}, scale=100, form='.1f')} points of held-out accuracy"
    return f"{_text({'mean': gap, 'margin': margin}, scale=1, form='.3g')} in held-out reward"


def who_leads(curves: Curves, figure: str) -> str:
    """One sentence on which arm is ahead at equal cost, by how much, and whether that is beyond noise."""
    if len(curves) < 2:
        return "There is only one arm, so nothing is compared."
    axis, cost, spent = equal_cost([rows for runs in curves.values() for rows in runs])
    values = {name: [float(figure_at(rows, axis, cost, figure)) for rows in runs] for name, runs in curves.items()}
    leader, second, *others = sorted(values, key=lambda name: -sum(values[name]))

    def lead_over(other: str) -> str:
        gap = estimate(np.subtract(values[leader], values[other]).tolist())
        if gap["margin"] is None:
            noise = "but one seed cannot tell that from noise"
        elif gap["margin"] < TIE:
            noise = f"but that is the same for all {len(gap['values'])} seeds, which gives no measure of noise"
        else:
            noise = f"which is {'beyond' if gap['mean'] > gap['margin'] else 'within'} noise"
        return f"'{other}' by {gap_text(figure, gap['mean'], gap['margin'])}, {noise}"

    is_tie = is_level(figure, statistics.fmean(values[leader]) - statistics.fmean(values[second]))
    text = f"'{leader}' and '{second}' are level" if is_tie else f"'{leader}' is ahead of {lead_over(second)}"
    if others:  # The first arm is usually the baseline.
        third = first if (first := next(iter(curves))) in others else others[-1]
        if not is_level(figure, statistics.fmean(values[leader]) - statistics.fmean(values[third])):
            text += f"; '{leader}' leads {lead_over(third)}"
    return f"At equal cost ({spent}), {text}."


def one_reply_findings(result: Row) -> list[str]:
    return [
        f"In the arm '{arm['name']}', with seed {', '.join(map(str, seeds))}, the model gives the same reply to nearly "
        "every problem."
        for arm in result["arms"]
        if (seeds := arm.get("one_reply_seeds"))
    ]


def comparison_rows(result: Row) -> list[dict[str, str]]:
    first, figure = result["arms"][0]["tokens"]["mean"], figure_of(result)
    text = partial(_text, scale=100, form=".1f") if figure == "accuracy" else partial(_text, scale=1, form=".3g")
    parts = dict.fromkeys(name for arm in result["arms"] for name in arm.get("rewards", ()))
    return [
        {
            "Arm": arm["name"],
            "At the end": text(arm[figure]),
            "Difference": text(arm[f"{figure}_difference"], "+"),
            **{f"Reward '{name}'": text(arm["rewards"].get(name)) for name in parts},
            "Tokens": f"{arm['tokens']['mean']:,.0f}" + (f" ({arm['tokens']['mean'] / first:.1%})" if first else ""),
            "Seconds": f"{arm['seconds']['mean']:,.0f}",
            "At equal tokens": text(arm[f"equal_tokens_{figure}"]),
            "Difference there": text(arm[f"equal_tokens_{figure}_difference"], "+"),
            "Matches at": "never" if arm["step_to_match"] is None else str(arm["step_to_match"]),
        }
        for arm in result["arms"]
    ]


def comparison_legend(result: Row) -> str:
    count = len(result["seeds"])
    seeds = f"with 95% intervals over {count} seeds" if count > 1 else "from one seed, which gives no interval"
    figure = figure_of(result)
    unit = f" in %{judged_by(result)}" if figure == "accuracy" else ", since not every run has an accuracy"
    return LEGEND.format(figure=figure, unit=unit, seeds=seeds, tokens=result["equal_tokens"])


def comparison_text(result: Row) -> str:
    table = text_table(comparison_rows(result))
    return "\n\n".join([table, comparison_legend(result), *one_reply_findings(result), printable(result["conclusion"])])


def _text(value: Row | None, sign: str = "", *, scale: int, form: str) -> str:
    if value is None:
        return ""
    margin = "" if value["margin"] is None else f" ± {scale * value['margin']:{form}}"
    return f"{scale * value['mean']:{sign}{form}}{margin}"
