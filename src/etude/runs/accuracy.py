"""Accuracy and rewards in rows of metrics.jsonl: which figures stand, and how they are put in words."""

import re
from collections.abc import Sequence

from etude.types import Row

# The keys that rest on verdicts. Under `reward/` are rewards' own names.
VERDICT_KEY = re.compile(r"(?!.*reward/)(eval_|eval/.+/|source/.+/)?(accuracy|all_wrong|all_right|pass@.+|judged)")
MAX_MEANS = 8


def standing(rows: Sequence[Row]) -> list[Row]:
    """The rows, with null for each accuracy that rests on a reward that has since proved to be no judge of right."""
    last = rows[-1] if rows else {}

    def stands(row: Row) -> bool:
        return row.get("graded") == last.get("graded") and row.get("judge") in (None, last.get("judge"))

    return [row if stands(row) else row | dict.fromkeys(filter(VERDICT_KEY.fullmatch, row)) for row in rows]


def evaluations(rows: list[Row], prefix: str = "eval_", name: str = "accuracy") -> list[Row]:
    """The rows that have this held-out figure."""
    return [row for row in rows if row.get(prefix + name) is not None]


def judged_by(row: Row, prefix: str = "") -> str:
    """The phrase that follows an accuracy: the reward that judged it if there are several, and how much it judged."""
    judge, share = row.get("judge"), row.get(f"{prefix}judged")
    part = f", of the {share:.0%} of replies that have a verdict" if share else ""
    return part + (f", judged by '{judge}' (eval.reward)" if judge else "")


def figure_text(name: str, value: float) -> str:
    return format(value, ".1%" if name == "accuracy" or name.endswith("success") else ".3g")


def accuracy_text(row: Row, prefix: str, label: str = "") -> str:
    """An evaluation's accuracy, and its interval after the label."""
    bounds = row.get(f"{prefix}pass@1_interval")
    return f"{row[f'{prefix}accuracy']:.1%}" + (f" ({label}{bounds[0]:.1%} to {bounds[1]:.1%})" if bounds else "")


def reward_means(row: Row, prefix: str = "") -> dict[str, float]:
    """Each reward's own mean by its name, if there are several."""
    start = f"{prefix}reward/"
    means = {key.removeprefix(start): mean for key, mean in row.items() if key.startswith(start) and mean is not None}
    named = [(name, mean) for name, mean in means.items() if "/" not in name]
    return dict(named[:MAX_MEANS]) if len(named) > 1 else {}


def reward_text(row: Row, prefix: str = "") -> str:
    parts = ", ".join(f"{name} {mean:.3g}" for name, mean in reward_means(row, prefix).items())
    return f"{row[f'{prefix}reward']:.3g}" + (f" ({parts})" if parts else "")
