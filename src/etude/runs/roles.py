"""A team's figures, each labelled with what it counts and with its role.

Under AT-GRPO, a training batch is made of candidate moves, while a held-out figure is always of whole episodes.
"""

import re
from collections.abc import Mapping

from etude.config import Settings
from etude.runs.diagnosis import recent_mean
from etude.types import Row

# Each role's metrics: the heading of its column, the title of its chart, and its format.
ROLE_FIGURES = {
    "reward": ("Reward of a move", "Reward of a move, by role", ".3g"),
    "team": ("Its team part", "Team part of a move's reward, by role", ".3g"),
    "local": ("Its local part", "Local part of a move's reward, by role", ".3g"),
    "length": ("Tokens in a move", "Tokens in a move, by role", ".1f"),
    "truncated": ("Moves cut off", "Moves that were cut off, by role", ".0%"),
    "informative": ("Moves whose candidates' rewards differ", "Moves whose candidates differ, by role", ".0%"),
    "entropy": ("Entropy of a token", "Entropy of a token, by role", ".2g"),
}
METHODS = {"at-grpo": "trained move by move (AT-GRPO)", "grpo": "trained on whole episodes", "single": "trained alone"}


def role_names(rows: list[Row]) -> list[str]:
    return [match[1] for row in rows[-1:] for key in row if (match := re.fullmatch("role/(.+)/reward", key))]


def by_role(rows: list[Row], name: str) -> dict[str, float]:
    """Each role's mean of a metric over the latest steps."""
    means = {role: recent_mean(rows, f"role/{role}/{name}") for role in role_names(rows)}
    return {role: mean for role, mean in means.items() if mean is not None}


def role_table(rows: list[Row]) -> list[Row]:
    means = {name: found for name in ROLE_FIGURES if (found := by_role(rows, name))}
    return [
        {"Role": role}
        | {
            ROLE_FIGURES[name][0]: format(of[role], ROLE_FIGURES[name][2]) if role in of else ""
            for name, of in means.items()
        }
        for role in role_names(rows)
    ]


def team_text(rows: list[Row], settings: Settings) -> str:
    """The team's roles, and how they are trained and counted."""
    if not (settings.get("team.use") and (roles := role_names(rows))):
        return ""
    policies = "a policy each" if settings["team.policies"] == "per-role" else "one policy"
    text = f"{', '.join(roles)}, with {policies}, {METHODS[settings['team.method']]}. "
    text += "Accuracy is the share of whole episodes that were solved."
    if _picks_best(settings):
        text += (
            f" In training, each move is the best of {settings['rollout.group']} candidates. Held out, it is a single "
            "reply, so that accuracy is lower."
        )
    return text


def team_titles(settings: Settings) -> Mapping[str, str]:
    """What a team's page calls the charts that any run has."""
    if not settings.get("team.use"):
        return {}
    unit = "a move's candidates" if _has_candidates(settings) else "a problem's episodes"
    return {
        "Accuracy": "Episodes solved",
        "Groups": f"Groups of {unit}, all roles",
        "Completions that were cut off": "Cut off, all roles",
        "Tokens in a completion": "Tokens, all roles",
        "Reward": "Reward, all roles",
        "Each reward, and other logged figures": "Parts of the reward, all roles",
        "Entropy": "Entropy of a token, all roles",
        "The actor's gradient norm": "Gradient norm, by policy",
        "Learning rate": "Learning rate, by policy",
    }


def team_labels(settings: Settings) -> Mapping[str, str]:
    """What a team's page calls the lines of those charts, by metric."""
    if not settings.get("team.use"):
        return {}
    unit, one = (
        ("candidate moves", "a candidate move") if _has_candidates(settings) else ("episodes", "a whole episode")
    )
    return {
        "accuracy": "training, each move the best candidate" if _picks_best(settings) else "training episodes",
        "eval_accuracy": "held out, one reply a move",
        "reward": f"of {one}, in training",
        "eval_reward": "of a whole episode, held out",
        "length": f"of {one}, in training",
        "eval_length": "of a whole episode, held out",
        "truncated": f"{unit}, in training",
        "eval_truncated": "held-out episodes with such a move",
        "all_wrong": "equal rewards, none solved",
        "all_right": "equal rewards, all solved",
        "reward/team": "a move's team part",
        "reward/local": "a move's local part",
        "grad_norm": "the policy of all roles, before clipping",
        "lr": "the policy of all roles",
    }


def _has_candidates(settings: Settings) -> bool:
    return bool(settings["team.method"] == "at-grpo")


def _picks_best(settings: Settings) -> bool:
    return _has_candidates(settings) and settings["team.continuation"] == "greedy"
