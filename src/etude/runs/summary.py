"""What a report says in words and tables: a run's state, its model, and its results."""

import json
import re
import statistics
from datetime import timedelta

from etude.runs import checkpoints
from etude.runs.accuracy import accuracy_text, evaluations, figure_text, judged_by, reward_text
from etude.runs.best import best_figure
from etude.runs.events import IMITATED
from etude.runs.folder import RunFolder
from etude.runs.roles import team_text
from etude.types import Row
from etude.utils.secrets import redacted

# One batch is too few problems to quote, so training figures are means over so many steps.
RECENT_STEPS = 10
# Spending this share of the tokens rounds to saving nothing.
MOST_SPENT = 0.995
# What a run records when the user names no method.
USUAL_METHODS = {"curriculum": (None, "auto", "curator", "uniform"), "allocation": (None, "auto", "full")}
NO_ACCURACY = " Nothing says what a right reply is, so the run has no accuracy."
STATES = {
    "running": "Running",
    "finished": "Finished",
    "ended": "Ended by a callback",
    "stopped": "Stopped",
    "failed": "Failed",
    "killed": "Killed",
}


def run_state(folder: RunFolder, rows: list[Row]) -> Row:
    """The folder's status, with the `step` reached and a `headline`."""
    status, settings, last = folder.status(), folder.manifest()["settings"], rows[-1] if rows else {}
    # A step whose evaluation failed has a checkpoint and no row.
    step, tokens = max([last.get("step", 0), *checkpoints.steps(folder.checkpoints)]), last.get("tokens", 0)
    state, steps, limit = status["state"], settings.get("steps", step), settings.get("token_limit")
    done = min(1, max(step / steps if steps else 1, tokens / limit if limit else 0))
    if state == "finished" and last.get("stopped"):
        state = "ended"
    headline = f"{STATES.get(state, state)}: {step} of {_steps(steps)}"
    headline += f", {tokens:,} of {limit:,} tokens" if limit else ""
    if state == "running" and 0 < done < 1:
        headline += f", about {_duration(last.get('seconds', 0) * (1 - done) / done)} of training left"
    return status | {"state": state, "step": step, "done": done, "headline": headline}


def facts(folder: RunFolder, rows: list[Row]) -> dict[str, str]:
    """What was trained, and where the results are."""
    settings, saved = redacted(folder.manifest()["settings"]), checkpoints.steps(folder.checkpoints)
    rank, step, best = settings.get("optim.lora_rank"), folder.model_step(), folder.best_record()
    found = {
        "Model": ", ".join(settings.get("team.models") or [str(settings.get("model", ""))])
        + (f", with LoRA of rank {rank}" if rank else ""),
        "Team": team_text(rows, settings),
        "Training data": setting_text(settings.get("data.train", "")),
        "Held-out data": setting_text(settings.get("data.eval", "")),
        "Reward": setting_text(settings.get("reward.use", "")),
        "Trained model": "none yet: it is written when the run finishes"
        if step is None
        else f"{folder.model}, from step {step}",
    }
    if any("found" in row for row in rows):
        found["Sampling"] = f"up to {settings['rollout.group']} distinct replies to each problem, weighted in the means"
    if folder.model_record().get("is_average"):
        found["Trained model"] += ", as an average of the latest steps' weights"
    if folder.manifest().get("is_warm_start"):
        found["Trained model"] = "this is a warm start, so it becomes step 0 of the run that holds this folder"
    if best:
        name, value = best_figure(best, rows)
        figure = "" if value is None else f", with {figure_text(name, value)} held-out {name}"
        found["Best model"] = f"{folder.best}, from step {best['step']}{figure}"
    if saved:
        found["Last checkpoint"] = f"step {saved[-1]}, in {folder.checkpoints}"
    if rows:
        found["Cost"] = f"{rows[-1]['tokens']:,} generated tokens, {_duration(rows[-1]['seconds'])} of training"
    return {name: text for name, text in found.items() if text}


def setting_text(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(setting_text, value))
    if isinstance(value, dict) and "use" in value:
        options = [f"{key} {setting_text(inner)}" for key, inner in value.items() if key != "use" and inner is not None]
        return setting_text(value["use"]) + (f" ({', '.join(options)})" if options else "")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def leading_figure(rows: list[Row], prefix: str = "eval_") -> str:
    """Accuracy, or reward where there is none."""
    return "accuracy" if evaluations(rows, prefix) else "reward"


def measurement(row: Row, prefix: str = "eval_", name: str = "accuracy", label: str = "") -> str:
    """An evaluation's accuracy with its interval, or its reward with each reward's mean, and its step."""
    text = reward_text(row, prefix) if name == "reward" else accuracy_text(row, prefix, label)
    return f"{text} at step {row['step']}"


def result_text(rows: list[Row], step: int) -> str:
    """The run's result in a few sentences. `step` is where the run is, which may be past its last evaluation."""
    name = leading_figure(rows)
    if not (evaluated := evaluations(rows, name=name)):
        return _training_text(rows)
    first, last = evaluated[0], evaluated[-1]
    judged = judged_by(last, "eval_") if name == "accuracy" else ""
    text = f"Held-out {name} was {measurement(last, name=name, label='95% interval ')}{judged}."
    if step > last["step"]:
        text += f" The model has trained for {_steps(step - last['step'])} since."
    earliest = f" The first evaluation gave {measurement(first, name=name)}."
    text += " That is the only evaluation." if first is last else earliest
    if name == "reward":
        text += NO_ACCURACY
    elif last.get("eval_reward") and not last["eval_accuracy"]:
        cause = "No episode succeeded" if "replies" in rows[-1] else "No reply was right"
        text += f" {cause}, so read the reward instead: it was {last['eval_reward']:.3g}."
    return text


def _training_text(rows: list[Row]) -> str:
    if losses := [f"{row['eval_loss']:.3g} at step {row['step']}" for row in evaluations(rows, name="loss")]:
        return f"The held-out loss was {losses[-1]}." + f" The first evaluation gave {losses[0]}." * (len(losses) > 1)
    is_evaluated = any("eval_accuracy" in row for row in rows)
    text = "No held-out reply was scored." if is_evaluated else "There is no held-out evaluation."
    if evaluations(rows, ""):
        return f"{text} Accuracy is of the training batches{judged_by(rows[-1])}."
    if scored := evaluations(rows, "", "reward"):
        return f"{text} The training reward was {measurement(scored[-1], '', 'reward')}.{NO_ACCURACY}"
    return text


def set_names(rows: list[Row]) -> list[str]:
    # `eval/NAME/reward/accuracy` is a reward that happens to be called accuracy.
    return [name for name in _names(rows, "eval/(.+)/accuracy") if "/reward/" not in f"{name}/"]


def source_names(rows: list[Row]) -> list[str]:
    return _names(rows, "source/(.+)/share")


def with_every_share(rows: list[Row]) -> list[Row]:
    """The training rows, with a share of 0 for each source that a step drew nothing from."""
    none = {f"source/{name}/share": 0.0 for name in source_names(rows)}
    return [none | row for row in rows if row["step"]]


def set_table(rows: list[Row]) -> list[Row]:
    table = []
    for name in set_names(rows):
        figure = leading_figure(rows, prefix := f"eval/{name}/")
        if evaluated := evaluations(rows, prefix, figure):
            label = "reward " * (figure == "reward")
            first = label + measurement(evaluated[0], prefix, figure) if len(evaluated) > 1 else ""
            latest, reward = label + measurement(evaluated[-1], prefix, figure), evaluated[-1].get(f"{prefix}reward")
            table.append({"Set": name, "First": first, "Latest": latest, "Latest reward": _figure(reward, ".3g")})
    return table


def source_table(rows: list[Row]) -> list[Row]:
    recent = with_every_share(rows)[-RECENT_STEPS:]

    def mean(name: str, key: str) -> float | None:
        """A source's mean over steps, weighted by its share, so that each problem counts once."""
        pairs = [(row.get(f"source/{name}/{key}"), row[f"source/{name}/share"]) for row in recent]
        known = [(value, share) for value, share in pairs if value is not None and share]
        return statistics.fmean(*zip(*known, strict=True)) if known else None

    return [
        {
            "Source": name,
            "Share": f"{statistics.fmean(row[f'source/{name}/share'] for row in recent):.1%}",
            "Accuracy": _figure(mean(name, "accuracy"), ".1%"),
            "Reward": _figure(mean(name, "reward"), ".3g"),
        }
        for name in source_names(recent)
    ]


def _names(rows: list[Row], pattern: str) -> list[str]:
    keys = dict.fromkeys(key for row in rows for key in row)
    return [match[1] for key in keys if (match := re.fullmatch(pattern, key))]


def _figure(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _steps(count: int) -> str:
    return f"{count} step{'s' * (count != 1)}"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def savings(rows: list[Row]) -> str:
    """What the allocator saved, or nothing if it finished everything."""
    spent = rows[-1].get("allocation/spent_so_far") if rows else None
    if not spent or spent >= MOST_SPENT:
        return ""
    saved = rows[-1]["tokens"] * (1 / spent - 1)
    return (
        f"Allocation saved about {saved:,.0f} tokens, {1 - spent:.0%} of what finishing every rollout would have taken."
    )


def closing_facts(folder: RunFolder) -> list[str]:
    """What the terminal says of the methods' work when a run ends."""
    count = sum(1 for _ in folder.suspects.rows())
    suspects = (
        f"{count:,} training problem{'s' * (count > 1)} may be broken, and there may be more. The report says why."
    )
    rows = folder.read_metrics()
    return list(filter(None, [savings(rows), suspects * bool(count), _unused_methods(folder, rows)]))


def _unused_methods(folder: RunFolder, rows: list[Row]) -> str:
    """A sentence for a run that was given an allocator or a curriculum, and never sampled."""
    settings, trained = folder.manifest()["settings"], [row for row in rows if row["step"]]
    named = [f"{key}={use}" for key, usual in USUAL_METHODS.items() if (use := settings.get(f"{key}.use")) not in usual]
    if not (named and trained and all(IMITATED in row for row in trained)):
        return ""
    return f"Every step imitated, so {' and '.join(named)} never ran. Raise `steps`, or set imitation=false."
