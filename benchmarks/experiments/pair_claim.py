"""PAIR against finishing every rollout, and against the other ways to spend less, on Countdown with its working."""

from measuring.figures import difference, mean
from measuring.options import Options
from measuring.results import Table
from measuring.timed_runs import Runs, TimedArm, shared_start, train_arms
from small import tasks

SEEDS = range(40, 45)
SECONDS, SHARE = 180, 0.6
# RLOO is unbiased with every allocator.
SHARED = {"curriculum.use": "uniform", "objective.use": "rloo", "allocation.use": "full", "rollout.problems": 4}
PAIR = "two-level"
ARMS = {
    PAIR: {"allocation.use": "two-level"},
    "half the problems": {"rollout.problems": 2},
    "groups of 4": {"rollout.group": 4},
    "dynamic sampling": {"allocation.use": "dynamic", "rollout.problems": 2},
    "pointwise (VIP)": {"allocation.use": "vip"},
}


def with_working(options: Options) -> Table:
    """The pretrained model on Countdown with three digits, after imitating careless searches of over 100 tokens.

    `full` has 180 s, and the others 60% of that, over 5 seeds. Each has the steered rate and its own defaults, at half
    of `full`'s rollouts. The targets are that `two-level` ends level with `full` or ahead in the mean, and ahead of
    each of the others. It takes 90 minutes of one core.
    """
    task = tasks.careless_countdown(shared_start(options, tasks.countdown_with_working())[0])
    arms = {"full": TimedArm(SHARED, (SHARE * SECONDS, SECONDS))}
    arms |= {name: TimedArm(SHARED | own, (SHARE * SECONDS,)) for name, own in ARMS.items()}
    runs = train_arms(options, "careless", task, arms, SEEDS)
    full, pair = runs.pop("full"), runs[PAIR].accuracy()

    def row(name: str, own: Runs, mark: int = -1) -> dict:
        spent = {key.capitalize(): own.at(key, mark)["mean"] for key in ("seconds", "step", "tokens")}
        lead = None if name == PAIR else difference(pair, own.accuracy(mark))
        return {"Arm": name, "Accuracy": own.accuracy(mark), "`two-level`'s lead": lead} | spent

    rows = [row("full", full), row("full, stopped early", full, 0), *(row(name, own) for name, own in runs.items())]
    rows[0] |= {"Reply": full.metric("length"), "Oracle's saving, %": oracles_saving(full)}
    leads = {each["Arm"]: lead["mean"] for each in rows if (lead := each["`two-level`'s lead"])}
    formats = {"`two-level`'s lead": "+.1f", "Seconds": ".0f", "Step": ".0f", "Tokens": ",.0f"}
    return Table(
        [*rows, {"Arm": "the start", "Accuracy": full.before}],
        formats,
        ["Reply", "Oracle's saving, %"],
        [f"a lead over {name}" for name, lead in leads.items() if lead < 0 and name != "full, stopped early"],
    )


def oracles_saving(full: Runs) -> dict:
    """The share of `full`'s seconds that went to sampling groups whose rewards were equal, which are never trained."""
    sampling = full.metric("sample_seconds") / (full.metric("sample_seconds") + full.metric("update_seconds"))
    return mean([100 * sampling * run["flat_tokens"] / run["curve"][-1]["tokens"] for run in full.runs])
