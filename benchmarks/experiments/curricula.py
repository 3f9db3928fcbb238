"""The curator against even draws and the other curricula."""

import random
import statistics
from collections.abc import Callable
from difflib import SequenceMatcher
from itertools import pairwise

from measuring.arms import Arm, arms_table, compare
from measuring.examples import example_task
from measuring.figures import Figure, mean
from measuring.options import Options
from measuring.results import Table

from etude.tasks import TASKS

# The best rate for even draws on `chains-wide`.
TUNED = {"optim.lr": 2e-4}


def curricula(*names: str) -> dict[str, dict]:
    return {f"`{name}`": {"curriculum.use": name} for name in names}


def curator(options: Options) -> Table:
    """The pretrained model on word problems mixed with GSM8K, with even draws and with the curator, over 3 seeds.

    --data holds the files of examples/word_problems, and gsm8k_train.jsonl. A run takes about ten minutes.
    """
    task = example_task(options, "word_problems.train", wide=True) | {"eval.every": 10}
    arms = compare(options, None, task, curricula("uniform", "curator"), options.seeds(range(3)))
    chooser = arms["`curator`"]
    shares = (sum(row.get("curriculum/seconds", 0) for row in rows) / rows[-1]["seconds"] for rows in chooser.metrics)
    more = {"Time to match, %": time_to_match(chooser, arms["`uniform`"])}
    more |= {"Time in choosing, %": 100 * statistics.fmean(shares)}
    table = arms_table(arms, more={"`curator`": more})
    table.formats.update(dict.fromkeys(more, ".0f"))
    return table


def time_to_match(arm: Arm, control: Arm) -> Figure | str:
    """The arm's seconds to the control's mean final accuracy, in % of the control's whole run on the same seed."""
    times = [seconds_to(control.accuracy["mean"] / 100, rows) for rows in arm.evaluations()]
    if None in times:
        return "not on every seed"
    return mean([100 * time / rows[-1]["seconds"] for time, rows in zip(times, control.metrics, strict=True)])


def seconds_to(target: float, evaluations: list[dict]) -> float | None:
    """The time is interpolated between evaluations. If the first after step 0 is past the target, its time is taken."""
    points = [(row["seconds"], row["eval_accuracy"]) for row in evaluations if row["step"]]
    if points[0][1] >= target:
        return points[0][0]
    for (start, low), (end, high) in pairwise(points):
        if high >= target:
            return start + (end - start) * (target - low) / (high - low)
    return None


def rivals(options: Options) -> Table:
    """The tiny model on `chains-wide` for 50 steps, with each curriculum, over 20 seeds."""
    arms = curricula("curator", "uniform", "pcl", "guided")
    arms["`curator`, with no prior"] = {"curriculum.use": "curator", "curriculum.prior": 0}
    task = TUNED | {"steps": 50, "eval.every": 0}
    return arms_table(compare(options, "chains-wide", task, arms, options.seeds(range(20))))


def prefix_share(reply: str, answer: str) -> float:
    return sum(reply[:end] == answer[:end] for end in range(1, len(answer) + 1)) / len(answer)


def four_rewards(reply: str, answer: str) -> float:
    ends_well = reply[-2:-1] == "#"
    return 2 * (reply == answer) + 0.5 * ends_well + 0.5 * (reply[-1:] == answer[-1]) - 0.005 * len(reply)


SHAPES: dict[str, Callable[[str, str], float]] = {
    "Right or wrong": lambda reply, answer: float(reply == answer),
    "A cost for each token": lambda reply, answer: (reply == answer) - 0.01 * len(reply),
    "Credit for a right beginning": prefix_share,
    "A penalty on long replies": lambda reply, answer: (reply == answer) - 1.0 * (len(reply) > 50),
    "Credit for the last digit": lambda reply, answer: 0.7 * (reply == answer) + 0.3 * (reply[-1:] == answer[-1]),
    "Outliers": lambda reply, answer: -5.0 if random.random() < 0.003 else float(reply == answer),
    "Noise": lambda reply, answer: (reply == answer) + random.gauss(0, 0.2),
    "Four rewards, summed": four_rewards,
    # As with a reward model, whose scores can be compared only among replies to one prompt.
    "An offset for each problem": lambda reply, answer: (reply == answer) + len(answer) / 30,
    "Likeness to the answer": lambda reply, answer: SequenceMatcher(None, reply, answer).ratio(),
}


class Shaped:
    """A reward with one of `SHAPES`, by name, since a lambda cannot be sent to a run's own process."""

    def __init__(self, shape: str) -> None:
        self.shape = shape

    def __call__(self, completion: str, answer: str, **row: object) -> dict[str, float]:
        return {"score": SHAPES[self.shape](completion, answer), "acc": completion == answer}


def shaped_rewards(options: Options) -> Table:
    """The tiny model on `chains-wide` for 40 steps, over 5 seeds, with rewards shaped as users shape them.

    The last two cases change the bank instead. The curator was tuned on the first three rewards, the noise and the
    offset.
    """
    cases = {name: {"reward.use": Shaped(name)} for name in SHAPES}
    cases["Only 200 problems"] = {"data.train": TASKS["chains-wide"].rows("train")[:200]}
    cases["`chains`, where most problems teach"] = {"data.train": "chains"}
    rows, arms = [], curricula("uniform", "curator")
    for name, case in options.cases(cases).items():
        task = TUNED | {"steps": 40, "eval.every": 0} | case
        even, chosen = compare(options, "chains-wide", task, arms, options.seeds(range(5)), name).values()
        lead = chosen.percent("accuracy_difference")
        rows.append({"Case": name, "`uniform`": even.accuracy, "`curator`": chosen.accuracy, "Lead": lead})
    return Table(rows, {"Lead": "+.1f"})


def paper_form(options: Options) -> Table:
    """The curator without its prior, and the paper's rivals, on the tiny model for 100 steps, over 5 seeds.

    `chains-wide` is the only bank on which any method was tuned.
    """
    plain = {"curriculum.use": "curator", "curriculum.prior": 0}
    arms = {
        "uniform": {},
        "shortest first": {"curriculum.use": "shortest", "curriculum.ramp_steps": 150},
        "SEC, given the levels": {"curriculum.use": "sec", "curriculum.temperature": 0.07},
        "PCL": {"curriculum.use": "pcl", "curriculum.candidates": 128},
        "curator": plain,
        "curator, paid by mean absolute advantage": plain | {"curriculum.payoff": "advantage"},
        "curator, by regression": plain | {"curriculum.update": "regression"},
    }
    banks = options.cases({"chains-wide": TUNED, "chains-padded": {}, "chains": {}, "arc-tiny": {}})
    rows = {name: {"Curriculum": name} for name in ("before training", *arms)}
    for bank, task in banks.items():
        finished = compare(options, bank, task | {"steps": 100}, arms, options.seeds(range(5)), bank)
        rows["before training"][bank] = finished["uniform"].accuracy_before
        for row in arms_table(finished).rows:
            rows[row["Arm"]] |= {bank: row["Accuracy"], f"{bank}: tokens, %": row["Tokens, %"]}
    return Table(list(rows.values()), {f"{bank}: tokens, %": ".0f" for bank in banks})
