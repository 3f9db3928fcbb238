"""Which of two evaluations is the better."""

from collections.abc import Sequence
from pathlib import Path

from etude.runs.accuracy import figure_text, standing
from etude.types import Row


def is_better(new: Row, old: Row) -> bool:
    """Whether `new` beats `old`, by `accuracy` where both have one and then by `reward`. None is unmeasured."""
    if (new["reward"] is None) != (old["reward"] is None):
        return old["reward"] is None
    names = [name for name in ("accuracy", "reward") if new[name] is not None and old[name] is not None]
    return [new[name] for name in names] > [old[name] for name in names]


def best_figure(best: Row, rows: Sequence[Row]) -> tuple[str, float | None]:
    """The name and value of what the record of best/ was chosen by: its accuracy, while that stands, or its reward."""
    withdrawn = any(row["step"] == best["step"] and row.get("eval_accuracy") is None for row in standing(rows))
    name = "reward" if best["accuracy"] is None or withdrawn else "accuracy"
    return name, best[name]


def better_than_last(best: Row, rows: Sequence[Row], folder: Path) -> str | None:
    """What to say if the model in `folder`, whose record is `best`, did better than the run's last."""
    if not (best and rows):
        return None
    name, value = best_figure(best, rows)
    if value is None or (last := rows[-1].get(f"eval_{name}")) is None or value <= last:
        return None
    return (
        f"The last model is not the best: held-out {name} was {figure_text(name, value)} at step {best['step']}, "
        f"against {figure_text(name, last)} now. That model is in {folder}."
    )
