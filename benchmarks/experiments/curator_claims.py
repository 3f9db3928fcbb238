"""The curator on the pretrained model: on broken banks, in its paper's table, and with the default allocator.

Every arm has the default objective and the steered rate, and steps of 8 problems × 8 independent replies. PCL's
candidates, SEC's temperature and the curator's constants are the best of three or four on the tiny model.
"""

import statistics
from collections.abc import Callable

from measuring.figures import difference, geometric_mean, mean
from measuring.options import Options
from measuring.results import Table
from measuring.timed_runs import Runs, Task, TimedArm, train_arms
from small import tasks

SEEDS = range(20, 25)
INDEPENDENT = {"rollout.distinct": False}
EVEN = INDEPENDENT | {"curriculum.use": "uniform", "allocation.use": "full"}
SEC = INDEPENDENT | {"curriculum.use": "sec", "curriculum.temperature": 0.07}
PCL = INDEPENDENT | {"curriculum.use": "pcl", "curriculum.candidates": 256}
CURATOR = INDEPENDENT
PRIOR_ALONE = INDEPENDENT | {"curriculum.payoff": "none"}

BROKEN_SECONDS, LEAST_LEAD = 65, 5
# The curator was tuned on the first bank's kinds, and never saw the second's.
BROKEN_BANKS = {"tuned on": ("flaky", "guessed", "wrong gold", "unrelated"), "held back": ("arbitrary", "four choices")}

PUZZLES: dict[str, Callable[[], Task]] = {"Countdown": tasks.countdown, "Zebra": tasks.zebra, "1D-ARC": tasks.arc}
PUZZLE_SECONDS = 32
HALF_AND_END, END = (PUZZLE_SECONDS / 2, PUZZLE_SECONDS), (PUZZLE_SECONDS,)

# By task: the accuracy to reach, and the marks of even draws and of the defaults.
RACES = {"word problems": (40, (30, 60, 90), (15, 30, 45)), "Zebra": (33, HALF_AND_END, HALF_AND_END)}
WIDE_TARGET, WIDE_SEEDS = 35, range(50, 55)
RACE_FORMATS = {"Reached": ".0f", "After, s": ".0f"}
LEAST_SPEED, LEAST_LOWER_END, MOST_COST = 2, 1.3, 5


def _on_sound_requests(options: Options) -> Runs:
    arms = {"arm": TimedArm(CURATOR, (BROKEN_SECONDS,))}
    return train_arms(options, "requests", tasks.requests(options.data), arms, SEEDS)["arm"]


def broken_banks(options: Options) -> Table:
    """Routing CLINC150's requests for 65 s, in banks of which two fifths are broken, as small/routing.py says.

    The target is to end 5 points above both PCL and even draws, over 5 seeds. The oracle is the curator on a bank with
    no broken problem. --data holds clinc_train.jsonl and clinc_test.jsonl. It takes 45 minutes of one core.
    """
    settings = {"Even": EVEN, "PCL": PCL, "Curator": CURATOR}
    arms, rows, missed = {name: TimedArm(own, (BROKEN_SECONDS,)) for name, own in settings.items()}, [], []
    oracle = _on_sound_requests(options)
    for bank, kinds in options.cases(BROKEN_BANKS).items():
        runs = train_arms(options, bank, task := tasks.requests(options.data, kinds), arms, SEEDS)
        row = {"Broken": bank, "Start": oracle.before} | {name: own.accuracy() for name, own in runs.items()}
        leads = {f"Over {name}": difference(row["Curator"], row[name]) for name in ("Even", "PCL")}
        drawn = {f"{name}: broken draws, %": _broken_share(own) for name, own in runs.items()}
        rows.append(row | leads | {"Oracle": oracle.accuracy()} | drawn | _listed(runs["Curator"], task))
        missed += [f"{bank}: {name.lower()}" for name, lead in leads.items() if lead["mean"] < LEAST_LEAD]
    rows.append({"Broken": "none", "Curator": oracle.accuracy()} | _listed(oracle, tasks.requests(options.data)))
    details = [key for key in rows[0] if key.endswith("%") or key == "Listed"]
    return Table(rows, dict.fromkeys(leads, "+.1f") | dict.fromkeys(details, ".0f"), details, missed)


def _broken_share(arm: Runs) -> float:
    return 100 * statistics.fmean(1 - run["drawn"].get("sound", 0) / sum(run["drawn"].values()) for run in arm.runs)


def _listed(arm: Runs, task: Task) -> dict:
    """How many problems a run's report lists, and how those compare with the rows of the broken kinds."""
    broken = {row["prompt"] for row in task.settings["data.train"] if row["kind"] != "sound"}
    listed = [prompt in broken for run in arm.runs for prompt, _ in run["suspects"]]
    shares = {"Listed and broken, %": sum(listed) / max(1, len(listed))}
    shares["Broken and listed, %"] = sum(listed) / len(arm.runs) / max(1, len(broken))
    return {"Listed": len(listed) / len(arm.runs)} | {name: 100 * share for name, share in shares.items() if broken}


def paper_table(options: Options) -> Table:
    """Countdown, Zebra and 1D-ARC at small sizes, for 32 s from a start by imitation, over 5 seeds.

    The targets are that over all three the curator is level with PCL or ahead, and ahead of its prior alone; and that
    at half the time it has even draws' final accuracy, wherever those still gain in their second half. SEC is given
    each problem's level. It takes 50 minutes of one core.
    """
    arms = {"Even": TimedArm(EVEN, HALF_AND_END), "SEC": TimedArm(SEC, END), "PCL": TimedArm(PCL, END)}
    arms |= {"Curator": TimedArm(CURATOR, HALF_AND_END), "Its prior alone": TimedArm(PRIOR_ALONE, END)}
    by_puzzle = {name: train_arms(options, name, task(), arms, SEEDS) for name, task in options.cases(PUZZLES).items()}

    def row(arm: str, title: str = "", mark: int = -1) -> dict:
        cells = {puzzle: runs[arm].accuracy(mark) for puzzle, runs in by_puzzle.items()}
        leads = [difference(runs["Curator"].accuracy(), cells[puzzle]) for puzzle, runs in by_puzzle.items()]
        pooled = mean([value for lead in leads for value in lead["values"]]) if mark and arm != "Curator" else None
        teaching = 100 * statistics.fmean(runs[arm].metric("informative") for runs in by_puzzle.values())
        return {"Arm": title or arm} | cells | {"The curator's lead": pooled, "Teach, %": teaching if mark else None}

    rows = {arm: row(arm) for arm in arms}
    halves = [row(arm, f"{arm}, at half the time", 0) for arm in ("Even", "Curator")]
    missed = [f"a lead over {arm}" for arm in ("PCL", "Its prior alone") if rows[arm]["The curator's lead"]["mean"] < 0]
    missed += [
        f"half the seconds on {puzzle}"
        for puzzle in by_puzzle
        if rows["Even"][puzzle]["mean"] > max(half[puzzle]["mean"] for half in halves)
    ]
    start = {"Arm": "The start"} | {puzzle: runs["Even"].before for puzzle, runs in by_puzzle.items()}
    return Table([start, *rows.values(), *halves], {"The curator's lead": "+.1f", "Teach, %": ".0f"}, missed=missed)


def together(options: Options) -> Table:
    """The seconds to a set accuracy with the default curriculum and allocator, against even draws and full groups.

    The tasks are word problems in a bank that is mostly out of reach, and Zebra, over 5 seeds. The target is twice as
    soon, with an interval above 1.3. A run that never gets there counts its whole time if it has even draws, and
    twice that otherwise. The last row is a bank whose text says next to nothing of what teaches, where the methods may
    take 5% of the time. --data holds the files of clinc and mawps, and gsm8k_train.jsonl. It takes 30 minutes.
    """
    rows = []
    for name, (target, even_marks, marks) in options.cases(RACES).items():
        arms = {"even": TimedArm(EVEN, even_marks), "independent": TimedArm(CURATOR, marks)}
        task = tasks.zebra() if name == "Zebra" else tasks.wide_word_problems(options.data)
        rows += _race(options, name, task, target, arms | {"distinct": TimedArm({}, marks)}, SEEDS)
    missed = _too_slow(rows)
    cost = {"Methods' time, %": _overhead(_on_sound_requests(options))}
    rows.append({"Task": "routing", "Arm": "defaults, independent"} | cost)
    missed += ["the cost where choosing cannot help"] * (rows[-1]["Methods' time, %"] > MOST_COST)
    return Table(rows, RACE_FORMATS, missed=missed)


def together_wide(options: Options) -> Table:
    """The word problems of `together` again, with independent replies, to an accuracy that even draws reach.

    It has 5 new seeds, the same target of twice as soon, and the same --data. It takes 15 minutes of one core.
    """
    (_, even_marks, marks), task = RACES["word problems"], tasks.wide_word_problems(options.data)
    arms = {"even": TimedArm(EVEN, even_marks), "independent": TimedArm(CURATOR, marks)}
    rows = _race(options, "word problems", task, WIDE_TARGET, arms, WIDE_SEEDS)
    return Table(rows, RACE_FORMATS, missed=_too_slow(rows))


def _race(options: Options, name: str, task: Task, target: int, arms: dict[str, TimedArm], seeds: range) -> list[dict]:
    rows, runs = [], train_arms(options, name, task, arms, seeds)
    theirs = [seconds or arms["even"].marks[-1] for seconds in runs["even"].seconds_to(target)]
    for replies, arm in runs.items():
        reached = arm.seconds_to(target)
        ours = [seconds or 2 * arms[replies].marks[-1] for seconds in reached]
        sooner = None if replies == "even" else geometric_mean([a / b for a, b in zip(theirs, ours, strict=True)])
        row = {"Task": f"{name}, to {target}%", "Arm": "even draws" if replies == "even" else f"defaults, {replies}"}
        row |= {"Reached": sum(map(bool, reached)), "Sooner": sooner, "Ends at": arm.accuracy()}
        rows.append(row | {"After, s": arm.at("seconds")["mean"], "Methods' time, %": _overhead(arm)})
    return rows


def _too_slow(rows: list[dict]) -> list[str]:
    return [
        f"{row['Task']}: {row['Arm']}"
        for row in rows
        if (sooner := row["Sooner"])
        and (sooner["mean"] < LEAST_SPEED or (sooner["interval"] or [0])[0] < LEAST_LOWER_END)
    ]


def _overhead(arm: Runs) -> float:
    own = arm.metric("curriculum/seconds") + arm.metric("allocation/seconds")
    return 100 * own / (arm.metric("sample_seconds") + arm.metric("update_seconds"))
