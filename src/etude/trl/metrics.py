"""Etude's batches and rows, under TRL's metric names."""

import statistics
from collections.abc import Sequence

from etude.types import Group, Rollout, Row

RENAMED = {"loss": "loss", "grad_norm": "grad_norm", "lr": "learning_rate", "kl": "kl", "entropy": "entropy"}
RENAMED |= {"router_loss": "aux_loss", "entropy_weight": "entropy_coef"}
RENAMED |= {"clipped": "clip_ratio/region_mean", "logged/tool_calls": "tools/call_frequency"}
RENAMED |= {"logged/tool_failures": "tools/failure_frequency"}
EVALUATED = {"reward": "reward", "accuracy": "accuracy", "length": "completions/mean_length"}
EVALUATED |= {"truncated": "completions/clipped_ratio"}


def _spread(name: str, values: Sequence[float]) -> Row:
    return {name: statistics.stdev(values)} if len(values) > 1 else {}


def scores_of(rollouts: Sequence[Rollout]) -> dict[str, dict[Rollout, float]]:
    """Each reward's scores, in the rewards' order. Of two rewards with one name, the second has its number added."""
    scores: dict[str, dict[Rollout, float]] = {}
    for rollout in rollouts:
        for name, value in rollout.details.items():
            if "/" not in name and isinstance(value, int | float | None):
                scores.setdefault(name, {}).update({} if value is None else {rollout: value})
    return scores


def batch_logs(groups: Sequence[Group]) -> Row:
    rollouts = [rollout for group in groups for rollout in group.rollouts if rollout.weight]
    logs: Row = (
        {"completions/clipped_ratio": statistics.fmean(r.finish == "length" for r in rollouts)} if rollouts else {}
    )
    ended = [rollout for rollout in rollouts if rollout.finish == "stop"]
    for kind, some in (("length", rollouts), ("terminated_length", ended)):
        if not (lengths := [float(len(rollout.tokens)) for rollout in some if rollout.tokens]):
            continue
        figures = {"mean": statistics.fmean(lengths), "min": min(lengths), "max": max(lengths)}
        logs |= {f"completions/{name}_{kind}": value for name, value in figures.items()}
    for name, by_rollout in scores_of(rollouts).items():
        if scores := list(by_rollout.values()):
            logs |= {f"rewards/{name}/mean": statistics.fmean(scores)} | _spread(f"rewards/{name}/std", scores)
    if rewards := [reward for group in groups for reward in group.rewards]:
        flat = statistics.fmean(len(set(group.rewards)) < 2 for group in groups if group.rewards)
        logs |= {"reward": statistics.fmean(rewards), "frac_reward_zero_std": flat} | _spread("reward_std", rewards)
    return logs


def update_logs(row: Row) -> Row:
    logged = {RENAMED.get(key) or key.removeprefix("logged/"): row[key] for key in row if key.startswith("logged/")}
    renamed = {theirs: row[ours] for ours, theirs in RENAMED.items() if row.get(ours) is not None}
    seconds = row["sample_seconds"] + row["update_seconds"]
    return {"clip_ratio/region_mean": 0.0} | logged | renamed | {"step_time": seconds}


def evaluation_logs(figures: Row, prefix: str = "eval") -> Row:
    """The figures that `etude.evaluate` returns, under TRL's names."""
    logs = {f"{prefix}_{theirs}": figures[ours] for ours, theirs in EVALUATED.items() if figures.get(ours) is not None}
    for key, value in figures.items():
        if key.count("/") == 1 and key.startswith("reward/"):
            logs[f"{prefix}_rewards/{key.removeprefix('reward/')}/mean"] = value
    for name, of_set in figures.get("sets", {}).items():
        logs |= evaluation_logs(of_set, f"{prefix}_{name}")
    return logs


def evaluation_in(row: Row) -> Row:
    """A row's evaluation, in the form that `etude.evaluate` returns."""
    figures = {key.removeprefix("eval_"): value for key, value in row.items() if key.startswith("eval_")}
    for key, value in row.items():
        if key.startswith("eval/"):
            _, name, figure = key.split("/", 2)
            figures.setdefault("sets", {}).setdefault(name, {})[figure] = value
    return figures
