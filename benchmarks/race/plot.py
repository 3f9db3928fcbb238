"""The picture of a race: each run's held-out accuracy against its seconds of training."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter, ScalarFormatter

from race.courses import COURSES

SIDES = {"allocation": ("Etude", "#0b6bcb"), "trl": ("TRL", "#c2570c")}


def draw(race: dict, file: Path) -> None:
    """`race` is what `time_to_target.py --json` prints."""
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "race"})
    figure = Figure((4.6, 3.1), layout="constrained")
    axes = figure.subplots()
    for arm, (name, colour) in SIDES.items():
        for place, curve in enumerate(race["arms"][arm]["curves"]):
            seconds, accuracy = ([point[axis] for point in curve] for axis in ("seconds", "accuracy"))
            axes.plot(seconds, accuracy, color=colour, alpha=0.6, linewidth=1.2, label=None if place else name)
            axes.plot(seconds[-1], accuracy[-1], "o", color=colour, markersize=4)
    axes.axhline(race["target"], color="grey", linestyle="--", linewidth=0.8, label="target")
    axes.set_title(f"{COURSES[race['course']].title}: {race['speedup']:.2g}× sooner", fontsize=11)
    axes.set(xscale="log", xlabel="Seconds of training, on one CPU core", ylabel="Held-out accuracy")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter=ScalarFormatter())
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower center")
    figure.savefig(file, metadata={"Date": None, "Creator": None})
