"""Figures with 95% intervals over seeds, and their text.

A figure is a dict with a `mean`, and a `margin` or an `interval` unless it has one seed. `values` has each seed's.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

from etude.runs.comparison import estimate

Figure = dict[str, Any]


def mean(values: Sequence[float]) -> Figure:
    """The mean, with the margin of its t interval."""
    return estimate(values)


def difference(ours: Figure, theirs: Figure) -> Figure:
    """The first figure less the second, paired by seed."""
    return mean([a - b for a, b in zip(ours["values"], theirs["values"], strict=True)])


def geometric_mean(values: Sequence[float]) -> Figure:
    """The geometric mean, with its t interval. It suits times and ratios, since gains then multiply to the whole."""
    logs = mean([math.log(value) for value in values])
    interval = logs["margin"] and [math.exp(logs["mean"] + side * logs["margin"]) for side in (-1, 1)]
    return {"mean": math.exp(logs["mean"]), "interval": interval, "values": list(values)}


def text(value: Any, spec: str = ".1f") -> str:
    """A table's cell: a figure, a number or a list of numbers in the format `spec`, text as it is, or None as blank."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list):
        return ", ".join(text(entry, spec) for entry in value)
    if not isinstance(value, dict):
        return re.sub("^-", "\N{MINUS SIGN}", format(value, spec))
    if value.get("margin") is not None:
        return f"{text(value['mean'], spec)} ± {text(value['margin'], spec.lstrip('+'))}"
    if interval := value.get("interval"):
        return f"{text(value['mean'], spec)} ({text(interval[0], spec)} to {text(interval[1], spec)})"
    return text(value["mean"], spec)
