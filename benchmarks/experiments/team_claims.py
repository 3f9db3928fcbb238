"""AT-GRPO with the pretrained model: on Plan-Path against its two controls, and as a coder and a tester."""

from measuring.figures import difference, mean
from measuring.options import Options
from measuring.results import Table
from measuring.timed_runs import Runs, TimedArm, train_arms
from small import tasks

SEEDS = range(10, 15)
EQUAL_SECONDS, LONGER_SECONDS, TIMING_SECONDS = 100, 250, 20
LEAST_LEAD, TARGET = 10, 95
# The better of two settings for each control, on another seed.
EPISODES = {"objective.use": "explore", "rollout.problems": 4}
ALONE = {"team.use": None, "team.turns": None, "environment.use": "small.mazes:OneAgent"}
LONG_SEEDS, LONG_MARKS = range(30, 35), (300, 600)
CODE_SECONDS = 70


def plan_path(options: Options) -> Table:
    """A tool agent and a plan agent on 5×5 mazes, with two turns and one policy, from a start by imitation.

    AT-GRPO has its defaults. The targets are to lead both controls by 10 points after 100 s, to pass 95% by 250 s, and
    that a token with independent candidates costs no more than one agent's. There are 5 seeds, in 50 minutes of a core.
    """
    arms = {
        "AT-GRPO": TimedArm({}, (EQUAL_SECONDS, LONGER_SECONDS)),
        "Plain GRPO": TimedArm(EPISODES | {"team.method": "grpo"}, (EQUAL_SECONDS,)),
        "One agent, same tool": TimedArm(EPISODES | ALONE, (EQUAL_SECONDS,)),
        "timing": TimedArm({"rollout.distinct": False, "eval.problems": 2}, (TIMING_SECONDS,)),
    }
    runs = train_arms(options, "plan-path", tasks.plan_path(), arms, SEEDS)
    team, independent = runs["AT-GRPO"], runs.pop("timing")
    rows, cost = [{"Arm": "The start", "Accuracy": team.before}], "ms a token"
    for name, arm in runs.items():
        lead = None if arm is team else difference(team.accuracy(0), arm.accuracy())
        rows.append({"Arm": name, "Accuracy": arm.accuracy(0), "AT-GRPO's lead": lead, cost: _token_cost(arm)})
    missed = [f"the lead over {row['Arm']}" for row in rows[2:] if row["AT-GRPO's lead"]["mean"] < LEAST_LEAD]
    missed += ["95%"] * (team.accuracy()["mean"] < TARGET)
    missed += ["a token's cost"] * (_token_cost(independent)["mean"] > rows[-1][cost]["mean"])
    rows.append({"Arm": f"AT-GRPO after {LONGER_SECONDS} s", "Accuracy": team.accuracy()})
    rows.append({"Arm": "AT-GRPO, independent candidates", cost: _token_cost(independent)})
    return Table(rows, {"AT-GRPO's lead": "+.1f", cost: ".2f"}, missed=missed)


def plan_path_long(options: Options) -> Table:
    """The same team from the same start, for 600 s, which is to take it past 95%. It has 5 new seeds, in 55 minutes."""
    team = train_arms(options, "plan-path", tasks.plan_path(), {"team": TimedArm({}, LONG_MARKS)}, LONG_SEEDS)["team"]
    row = {
        "Start": team.before,
        f"After {LONG_MARKS[0]} s": team.accuracy(0),
        f"After {LONG_MARKS[1]} s": team.accuracy(),
    }
    row["Steps"] = team.at("step")["mean"]
    return Table([row], {"Steps": ".0f"}, missed=["95%"] * (team.accuracy()["mean"] < TARGET))


def _token_cost(arm: Runs) -> dict:
    """The milliseconds of sampling and training for each generated token, up to the first evaluation."""
    return mean([1000 * run["curve"][0]["seconds"] / run["curve"][0]["tokens"] for run in arm.runs])


def coder_and_tester(options: Options) -> Table:
    """The built-in `code` team on functions of one line, for 70 s beside the sandbox's time, from a start by imitation.

    It has the defaults, with 4 problems a step and 4 candidates a move, over 5 seeds. There is no target. It takes 20
    minutes.
    """
    arm = TimedArm({"rollout.problems": 4, "rollout.group": 4}, (CODE_SECONDS,))
    team = train_arms(options, "programs", tasks.one_line_programs(), {"team": arm}, SEEDS)["team"]
    gain = mean([value - team.before for value in team.accuracy()["values"]])
    row = {"Start": team.before, "Trained": team.accuracy(), "Gain": gain, "Steps": team.at("step")["mean"]}
    for step in ("first", "last"):
        row[f"Tester's pay, {step} step"] = mean([run[step]["role/tester/local"] for run in team.runs])
    return Table([row], {"Gain": "+.1f", "Steps": ".0f"} | {key: ".2f" for key in row if key.startswith("Tester")})
