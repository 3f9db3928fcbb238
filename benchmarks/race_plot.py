"""Draw what `time_to_target.py --json` printed, a panel for each file.

python benchmarks/race_plot.py function-calls.json --out docs/race.svg
"""

import argparse
import json
from pathlib import Path

import matplotlib
from courses import COURSES
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter, ScalarFormatter

SIDES = {"allocation": ("Etude", "#0b6bcb"), "trl": ("TRL", "#c2570c")}


def draw(axes, race: dict) -> None:
    for arm, (name, colour) in SIDES.items():
        for place, curve in enumerate(race["arms"][arm]["curves"]):
            seconds, accuracy = ([point[axis] for point in curve] for axis in ("seconds", "accuracy"))
            axes.plot(seconds, accuracy, color=colour, alpha=0.6, linewidth=1.2, label=None if place else name)
            axes.plot(seconds[-1], accuracy[-1], "o", color=colour, markersize=4)
    axes.axhline(race["target"], color="grey", linestyle="--", linewidth=0.8, label="target")
    axes.set_title(f"{COURSES[race['course']].title}: {race['speedup']:.2g}× sooner", fontsize=11)
    axes.set(xscale="log", xlabel="Seconds of training, on one CPU core")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter=ScalarFormatter())
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "race"})
    figure = Figure((4.6 * len(options.races), 3.1), layout="constrained")
    [panels] = figure.subplots(1, len(options.races), squeeze=False)
    for axes, path in zip(panels, options.races, strict=True):
        try:
            draw(axes, json.loads(path.read_text()))
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"{path} does not hold what `time_to_target.py --json` prints: {error}")
    panels[0].set_ylabel("Held-out accuracy")
    panels[-1].legend(frameon=False, loc="lower center")
    try:
        figure.savefig(options.out, metadata={"Date": None, "Creator": None})
    except (OSError, ValueError) as error:
        parser.error(f"cannot write {options.out}: {error}")


if __name__ == "__main__":
    main()
