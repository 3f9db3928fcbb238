"""Whether the defaults learn: on the demo, the examples and a game, in bf16, and from a teacher."""

import statistics

from measuring.arms import Arm, best_rate, compare
from measuring.examples import example, example_task
from measuring.figures import Figure, difference, mean
from measuring.options import Options
from measuring.results import Table

import etude

EXAMPLES = {"Function calls": "function_calls.train", "Word problems": "word_problems.train"}
BY_HAND = {"optim.warmup_steps": 3, "curriculum.use": "uniform", "objective.use": "rloo"}
# The points of accuracy by which bf16 may be behind. It was fixed before the first runs.
BF16_MARGIN = 3


def quickstart(options: Options) -> Table:
    """The recipe that `make demo` runs, over 5 seeds. A run takes a few minutes."""
    [arm] = compare(options, "quickstart", {}, {"defaults": {}}, options.seeds(range(5))).values()
    return Table([{"Before": arm.accuracy_before, "After": arm.accuracy}])


def real_tasks(options: Options) -> Table:
    """Each example on the defaults, against the best of three hand-set rates with even draws, and against imitation.

    --data holds the examples' files, and svamp.jsonl: see their READMEs. A run takes 10 to 30 minutes.
    """
    rows, seeds = [], options.seeds([3, 4, 5])
    for name, script in options.cases(EXAMPLES).items():
        task, has_svamp = example_task(options, script), name == "Word problems"
        svamp = example(script).problems(options.data / "svamp.jsonl") if has_svamp else []
        # The rate is chosen on a seed that is reported, which saves a run and can only favour the hand-set rate.
        rate = best_rate(options, None, task | BY_HAND, [5e-6, 1e-5, 2e-5], seeds[0], name)
        arms = {"defaults": {}, f"lr={rate:g}": BY_HAND | {"optim.lr": rate}}
        defaults, by_hand = compare(options, None, task, arms, seeds, name).values()
        imitating = example_task(options, script, imitate=True)
        [imitation] = compare(options, None, imitating, {"imitation": {}}, seeds[:1], name).values()
        row = {"Example": name, "Before": defaults.accuracy_before, "Defaults": defaults.accuracy}
        row |= {"Hand-set rate": by_hand.accuracy, "Imitation": imitation.accuracy, "Rate": rate}
        if has_svamp:
            harder = {"eval": svamp, "reward": task["reward.use"], "eval.problems": 2 if options.tiny else 300}
            for column, arm in {"SVAMP": defaults, "SVAMP by imitation": imitation}.items():
                row[column] = 100 * etude.evaluate(arm.folders[0], **harder)["accuracy"]
        rows.append(row)
    return Table(rows, {"Rate": "g"}, ["Rate", "SVAMP", "SVAMP by imitation"])


def environment(options: Options) -> Table:
    """The example of TextArena's Guess The Number, over 3 seeds.

    It needs the `textarena` extra. A run takes about 12 minutes.
    """
    task = example("guess_the_number.train").settings()
    [arm] = compare(options, None, task, {"defaults": {}}, options.seeds([3, 4, 5])).values()
    columns = {"Games won": "eval_accuracy", "Hints followed": "eval_reward/follows_hints"}
    columns |= {"Well formed": "eval_reward/well_formed"}

    def share(key: str, place: int) -> Figure:
        # An evaluation in which no guess follows a hint has no such share.
        return mean([100 * rows[place].get(key, 0) for rows in arm.evaluations()])

    before = {column: share(key, 0)["mean"] for column, key in columns.items()}
    after = {column: share(key, -1) for column, key in columns.items()}
    formats = {"Hints followed": ".0f", "Well formed": ".0f"}
    return Table([{"": "Before"} | before, {"": "After"} | after], formats, ["Well formed"])


def precision(options: Options) -> Table:
    """Each example on its defaults for 24 steps, in fp32 and in bf16, over 3 seeds.

    --data holds the examples' files. It takes about 25 minutes. The target is missed if bf16's accuracy is over
    3 points behind, or if the interval of its lead lies below zero.
    """
    rows, missed, seeds = [], [], options.seeds([6, 7, 8])
    arms = {dtype: {"optim.dtype": dtype} for dtype in ("float32", "bfloat16")}
    for name, script in options.cases(EXAMPLES).items():
        task = example_task(options, script) | {"steps": 24, "eval.problems": 256, "eval.at_start": False}
        fp32, bf16 = compare(options, None, task, arms, seeds, name).values()
        lead = bf16.percent("accuracy_difference")
        row = {"Example": name, "Accuracy in fp32": fp32.accuracy["mean"], "bf16's lead": lead}
        row["Its lead in training reward, × 100"] = difference(_training_reward(bf16), _training_reward(fp32))
        for column, arm in {"fp32, s": fp32, "bf16, s": bf16}.items():
            row[column] = arm.summary["seconds"]["mean"] / arm.summary["step"]["mean"]
        rows.append(row)
        missed += [name] * (lead["mean"] < -min(BF16_MARGIN, lead["margin"] or BF16_MARGIN))
    formats = {"bf16's lead": "+.1f", "Its lead in training reward, × 100": "+.1f"}
    return Table(rows, formats, ["Its lead in training reward, × 100"], missed)


def _training_reward(arm: Arm) -> Figure:
    return mean([100 * statistics.fmean(row["reward"] for row in rows if row["step"]) for rows in arm.metrics])


def distillation(options: Options) -> Table:
    """The tiny model on `chains` for 60 steps: RL alone, against distillation from the same model after RL.

    Each arm has the best of four rates on a seed of its own, and then 5 seeds. It takes about half an hour.
    """
    [teacher] = compare(options, "chains", {"eval.every": 0}, {"teacher": {}}, [100]).values()
    distill = {"objective.use": "distill", "objective.teacher": str(teacher.folders[0] / "model")}
    arms = {
        "`rloo`": {},
        "`distill`": distill,
        "`distill`, with the reward": distill | {"objective.reward_weight": 1.0},
    }
    for name, arm in arms.items():
        tuning = arm | {"steps": 60, "eval.every": 0}
        arms[name] = arm | {"optim.lr": best_rate(options, "chains", tuning, [1.5e-4, 3e-4, 6e-4, 1.2e-3], 101, name)}
    finished = compare(options, "chains", {"steps": 60, "eval.every": 5}, arms, options.seeds(range(5)))
    rows = [
        {"Arm": name, "Accuracy": arm.accuracy, "Tokens to 70%": _tokens_to(0.7, arm), "Rate": arms[name]["optim.lr"]}
        for name, arm in finished.items()
    ]
    rows.append({"Arm": "The teacher", "Accuracy": teacher.accuracy})
    return Table(rows, {"Tokens to 70%": ",.0f", "Rate": "g"}, ["Rate"])


def _tokens_to(accuracy: float, arm: Arm) -> Figure | str:
    reached = [[row["tokens"] for row in rows if row["eval_accuracy"] >= accuracy] for rows in arm.evaluations()]
    return mean([tokens[0] for tokens in reached]) if all(reached) else "not on every seed"
