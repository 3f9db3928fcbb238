"""The allocators against finishing every rollout, and the audit of their gradients."""

from measuring.arms import arms_table, compare, forced_settings
from measuring.examples import example_task
from measuring.options import Options
from measuring.results import Table
from workloads import alternating

from etude.jobs.frozen import audit_job

# Exploration's weights would bias the adaptive designs.
UNBIASED = {"curriculum.use": "uniform", "objective.use": "rloo", "allocation.use": "full", "steps": 30}


def two_level(budget: float) -> dict:
    """`two-level`, deciding from the prompt alone."""
    return {"allocation.use": "two-level", "allocation.budget": budget, "allocation.prefix": 0}


def long_replies(options: Options) -> Table:
    """The pretrained model on function calls, in one bank with GSM8K, which it answers at length and seldom rightly.

    --data holds the files of examples/function_calls, and gsm8k_train.jsonl. There are 3 seeds of ten minutes a run.
    """
    task = example_task(options, "function_calls.train") | UNBIASED
    gsm8k = {"use": str(options.data / "gsm8k_train.jsonl"), "reward": "math"}
    task |= {"data.train": [{"use": task["data.train"], "name": "calls"}, gsm8k], "rollout.max_tokens": 128}
    task |= {"eval.every": 10, "eval.problems": 256}
    arms = {
        "`full`, 20 steps": {"steps": 20},  # The others' 30 then take under 70% of its time.
        "`two-level` at 0.25, 30 steps": two_level(0.25),
        "`full` on 3 problems, 30 steps": {"rollout.problems": 3},
    }
    return arms_table(compare(options, None, task, arms, options.seeds(range(3))), shown=["Seconds"])


def short_replies(options: Options) -> Table:
    """The pretrained model on word problems mixed with GSM8K, whose replies have a few tokens, over 3 seeds.

    --data holds the files of examples/word_problems, and gsm8k_train.jsonl. A run takes about ten minutes.
    """
    task = example_task(options, "word_problems.train", wide=True) | UNBIASED | {"rollout.problems": 12}
    arms = {"`full`": {}, "`two-level` at 0.33": two_level(0.33), "`full` on 4 problems": {"rollout.problems": 4}}
    return arms_table(compare(options, None, task, arms, options.seeds(range(3))), shown=["Seconds"])


def rivals(options: Options) -> Table:
    """The tiny model on `chains-wide` for 300 steps, with each allocator, over 5 seeds.

    Each arm's rate is the best of three or more, except that the two from the prompt alone take `two-level`'s.
    """
    half_the_tokens = {"token_limit": 870_000}
    arms = {
        "`full`": {},
        "`pair`": {"allocation.use": "pair"},
        "`two-level`": {"allocation.use": "two-level"},
        "`two-level` at 0.34": two_level(0.34),
        "`two-level` at 0.25, twice the problems": two_level(0.25) | {"rollout.problems": 32} | half_the_tokens,
        "`vip`": {"allocation.use": "vip", "optim.lr": 1e-4},
        "`dynamic`": {"allocation.use": "dynamic", "rollout.problems": 4} | half_the_tokens,
        "`full`, half the problems": {"rollout.problems": 8},
        "`full`, groups of 4": {"rollout.group": 4},
    }
    finished = compare(options, "chains-wide", {"optim.lr": 2e-4}, arms, options.seeds(range(5)))
    return arms_table(finished, shown=["Tokens, %"])


def audit(options: Options) -> Table:
    """`etude audit` before training: 8 batches, each replayed 20,000 times under each design.

    Two cases have the tiny model. The third has the pretrained model, on word problems mixed with GSM8K, with replies
    that give a reason first. For it, --data holds the files of examples/word_problems, and gsm8k_train.jsonl.
    """
    cases = {"chains-wide": {"allocation.budget": 0.25}, "chains": {}, "word problems": two_level(0.33)}
    rows, sizes = [], (2, 2, 100) if options.tiny else (16, 8, 20_000)
    for name, task in options.cases(cases).items():
        recipe, (practice, batches, replays) = name, sizes
        if name == "word problems":
            task |= example_task(options, "word_problems.train", wide=True, explain=True) | {"rollout.problems": 12}
            recipe, practice = None, min(practice, 10)
        # A random model is never right, and an audit needs rewards that differ.
        task |= forced_settings(options) | ({"reward.use": alternating} if options.tiny else {})
        for design in audit_job(recipe, task, practice, batches, replays)["designs"]:
            efficiency = {"mean": design["efficiency"], "margin": 2 * design["efficiency_standard_error"]}
            row = {"Bank": name, "Design": design["design"], "Bias": design["bias"]}
            row |= {"Standard error": design["bias_standard_error"], "Squared error": design["mse"]}
            rows.append(row | {"Efficiency": None if design["biased"] else efficiency})
    return Table(rows, {"Bias": ".3f", "Standard error": ".3f", "Squared error": ".2f", "Efficiency": ".2f"})
