"""What imitation, the safeguards and the curriculum's control did, in words, from the rows of metrics.jsonl."""

import statistics
from collections.abc import Sequence

from etude.types import Row

WENT_BACK, TRIAL_TOKENS, AT_END = "safeguard/went_back_to", "safeguard/trial_tokens", "safeguard/at_end"
IMITATED, IMITATION_CHOICE = "imitation/replies", "imitation/choice"
TOO_HIGH = "a rate of {:.2g} is probably too high: try optim.lr=auto, in a new `out`"


def events(row: Row) -> list[str]:
    """What happened at this step."""
    found = [row[IMITATION_CHOICE]] if IMITATION_CHOICE in row else []
    if WENT_BACK in row:
        remedy = "with steps half as long" if row["safeguard/slowed"] else f"but {TOO_HIGH.format(row['lr'])}"
        found.append(
            f"By step {row['step']} the model was damaged: on the same training problems its mean reward was "
            f"{row['safeguard/damaged_reward']:.3g}, against {row['safeguard/restored_reward']:.3g} at step "
            f"{row[WENT_BACK]}. The run went back to those weights and "
            + ("ends with them." if row.get(AT_END) else f"goes on, {remedy}.")
        )
    if row.get("curriculum/gave_up"):
        found.append(
            f"By step {row['step']}, the problems that the curriculum chose taught no more than those drawn evenly, "
            "so it went back to even draws. It tries again if its predictions improve."
        )
    return found


def safeguards_summary(rows: Sequence[Row]) -> list[str]:
    """Sentences on what the safeguards did over a whole run, for its report."""
    repeats = [row["step"] for row in rows if WENT_BACK in row][1:]
    found = [event for row in rows if row["step"] not in repeats for event in events(row)]
    if repeats:
        found.append(f"It went back again at step {', '.join(map(str, repeats))}.")
    if weights := [row["safeguard/rarity"] for row in rows if "safeguard/rarity" in row]:
        found.append(
            "To keep the model exploring, groups in which good replies were rare counted for more: "
            f"{statistics.fmean(weights):.1f} times on average (safeguards.explore)."
        )
    if any(shares := [row["safeguard/doubted"] for row in rows if "safeguard/doubted" in row]):
        found.append(
            f"{statistics.fmean(shares):.0%} of replies were a wrong one that the model gave every time, and were "
            "made less likely so that it tries others (safeguards.explore)."
        )
    if cleared := [row["step"] for row in rows if TRIAL_TOKENS in row and WENT_BACK not in row]:
        found.append(
            f"The batches' rewards had fallen at step {', '.join(map(str, cleared))}, but earlier weights did not do "
            "clearly better on the same problems, so the run went on (safeguards.recover)."
        )
    return found
