"""AT-GRPO against the same team with plain GRPO, and against one agent, on equal numbers of generated tokens."""

from dataclasses import replace

from measuring.arms import arms_table, compare
from measuring.examples import example_task
from measuring.figures import difference, mean
from measuring.options import Options
from measuring.results import Table
from workloads import MODEL

import etude


def word_problems(options: Options) -> Table:
    """The pretrained model as the team of examples/word_problems, for 60,000 tokens, over 4 seeds.

    --data holds that example's files. A run takes about 15 minutes.
    """
    if options.tiny:  # A random model never writes an operation, and so would have no accuracy.
        options = replace(options, settings={"model": MODEL, "rollout.max_tokens": 8} | options.settings)
    methods = {"AT-GRPO": "at-grpo", "Plain GRPO": "grpo", "One agent": "single"}
    arms = {name: example_task(options, "word_problems.team", method=method) for name, method in methods.items()}
    return arms_table(compare(options, None, {}, arms, options.seeds(range(4))))


def mazes(options: Options) -> Table:
    """The tiny model on `plan-path-tiny` for 250,000 tokens, over 5 seeds.

    Each arm has the best of four rates and two batch sizes.
    """
    arms = {
        "Plain GRPO": {"team.method": "grpo", "optim.lr": 3e-4},
        "One agent": {"team.method": "single", "optim.lr": 1.5e-4},
        "AT-GRPO": {},
        "AT-GRPO, a policy per role": {"team.policies": "per-role"},
    }
    task = {"token_limit": 250_000, "eval.every": 0}
    finished = compare(options, "plan-path-tiny", task, arms, options.seeds(range(5)))
    plain, *_, per_role = finished.values()
    swapped = mean([100 * etude.evaluate(run, team={"swap": True})["accuracy"] for run in per_role.folders])
    table, gap = arms_table(finished), difference(swapped, plain.accuracy)
    table.rows.append({"Arm": "Those policies, swapped", "Accuracy": swapped, "Difference": gap})
    table.rows.append({"Arm": "The untrained team", "Accuracy": plain.accuracy_before})
    return table
