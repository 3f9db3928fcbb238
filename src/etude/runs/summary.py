"""What a report says in words and tables: a run's state, its model, its results and its accuracy."""

import json
import re
import statistics
from datetime import timedelta

from etude.runs import checkpoints
from etude.runs.folder import MODEL_STEP, RunFolder
from etude.runs.progress import judged_by
from etude.types import Row

# One batch is too few problems to quote, so training figures are means over so many steps.
RECENT_STEPS = 10
STATES = {
    "running": "Running",
    "finished": "Finished",
    "ended": "Ended by a callback",
    "stopped": "Stopped",
    "failed": "Failed",
    "killed": "Killed",
    "unknown": "Unknown state",
}


def run_state(folder: RunFolder, rows: list[Row]) -> Row:
    """The folder's status, with the `step` reached and a `headline`."""
    status, settings, last = folder.status(), folder.manifest().get("settings", {}), rows[-1] if rows else {}
    # A step whose evaluation failed has a checkpoint and no row.
    step, tokens = max([last.get("step", 0), *checkpoints.steps(folder.checkpoints)]), last.get("tokens", 0)
    state, steps, limit = status["state"], settings.get("steps", step), settings.get("token_limit")
    done = min(1, max(step / steps if steps else 1, tokens / limit if limit else 0))
    if state == "unknown" and _model_step(folder) == step and (done == 1 or last.get("stopped")):
        state = "finished"
    if state == "finished" and last.get("stopped"):
        state = "ended"
    headline = f"{STATES.get(state, state)}: {step} of {_steps(steps)}"
    headline += f", {tokens:,} of {limit:,} tokens" if limit else ""
    if state == "running" and 0 < done < 1:
        headline += f", about {_duration(last.get('seconds', 0) * (1 - done) / done)} of training left"
    return status | {"state": state, "step": step, "done": done, "headline": headline}


def facts(folder: RunFolder, rows: list[Row]) -> dict[str, str]:
    """What was trained, and where the results are."""
    settings, saved = folder.manifest().get("settings", {}), checkpoints.steps(folder.checkpoints)
    rank, step, best = settings.get("optim.lora_rank"), _model_step(folder), folder.best_record()
    found = {
        "Model": ", ".join(settings.get("team.models") or [str(settings.get("model", ""))])
        + (f", with LoRA of rank {rank}" if rank else ""),
        "Training data": setting_text(settings.get("data.train", "")),
        "Held-out data": setting_text(settings.get("data.eval", "")),
        "Reward": setting_text(settings.get("reward.use", "")),
        "Trained model": "none yet: it is written when the run finishes"
        if step is None
        else f"{folder.model}, from step {step}",
    }
    if best:
        found["Best model"] = f"{folder.best}, from step {best['step']}, with {best['accuracy']:.1%} held-out accuracy"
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


def evaluations(rows: list[Row], prefix: str = "eval_") -> list[Row]:
    return [row for row in rows if row.get(f"{prefix}accuracy") is not None]


def measurement(row: Row, prefix: str = "eval_", label: str = "") -> str:
    """An evaluation's accuracy, with its interval and its step."""
    bounds = row.get(f"{prefix}pass@1_interval")
    interval = f" ({label}{bounds[0]:.1%} to {bounds[1]:.1%})" if bounds else ""
    return f"{row[f'{prefix}accuracy']:.1%}{interval} at step {row['step']}"


def accuracy_text(rows: list[Row], step: int) -> str:
    """`step` is where the run is, which may be past its last evaluation."""
    if not (evaluated := evaluations(rows)):
        return f"There is no held-out evaluation. Accuracy is of the training batches{judged_by((rows or [{}])[-1])}."
    first, last = evaluated[0], evaluated[-1]
    text = f"Held-out accuracy was {measurement(last, label='95% interval ')}{judged_by(last)}."
    if step > last["step"]:
        text += f" The model has trained for {_steps(step - last['step'])} since."
    text += " That is the only evaluation." if first is last else f" The first evaluation gave {measurement(first)}."
    if last.get("eval_reward") and not last["eval_accuracy"]:
        cause = "No episode succeeded" if "replies" in rows[-1] else "No score reached eval.threshold"
        text += f" {cause}, so read the reward instead: it was {last['eval_reward']:.3g}."
    return text


def set_names(rows: list[Row]) -> list[str]:
    # By the interval, since `eval/NAME/reward/accuracy` is a reward that happens to be called accuracy.
    return _names(rows, "eval/(.+)/pass@1_interval")


def source_names(rows: list[Row]) -> list[str]:
    return _names(rows, "source/(.+)/share")


def with_every_share(rows: list[Row]) -> list[Row]:
    """A step that drew nothing from a source has no key for it, which means a share of 0."""
    none = {f"source/{name}/share": 0.0 for name in source_names(rows)}
    return [none | row for row in rows if row["step"]]


def set_table(rows: list[Row]) -> list[Row]:
    table = []
    for name in set_names(rows):
        if evaluated := evaluations(rows, prefix := f"eval/{name}/"):
            first = measurement(evaluated[0], prefix) if len(evaluated) > 1 else ""
            latest, reward = measurement(evaluated[-1], prefix), evaluated[-1].get(f"{prefix}reward")
            table.append({"Set": name, "First": first, "Latest": latest, "Latest reward": _figure(reward, ".3g")})
    return table


def source_table(rows: list[Row]) -> list[Row]:
    recent = with_every_share(rows)[-RECENT_STEPS:]

    def mean(name: str, key: str) -> float | None:
        """Weighted by share, so that a step with one problem of the source counts for one problem."""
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


def _model_step(folder: RunFolder) -> int | None:
    """From the record alone: checking the weights would read all of them at each refresh."""
    try:
        return int(json.loads((folder.model / MODEL_STEP).read_bytes())["step"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _figure(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _steps(count: int) -> str:
    return f"{count} step{'s' * (count != 1)}"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
