"""What a program's result says, in words for the proposer. Each remark states only what was measured."""

from etude.discovery.halving import changed, curve_points, is_rising
from etude.types import Row

# The share of steps or episodes from which something is worth a remark.
MOST = 0.5
# The successes and failures that a comparison of their rewards needs.
LEAST_EPISODES = 5


def remarks(result: Row) -> list[str]:
    return [*_on_copying(result), *_on_training(result), *_on_failures(result), *_on_the_program(result)]


def _on_copying(result: Row) -> list[str]:
    if not (found := result["controller"]):
        return []
    return [
        f"The program solves the task itself: copying entries {found['entries']} of the observation as the action "
        f"succeeds in {found['copied_success']:.0%} of episodes."
        + " Such a program cannot win. Show the agent the situation, and not what to do."
        * result["barred"]
    ]


def _on_training(result: Row) -> list[str]:
    points = curve_points(result)
    findings = []

    def since(point: tuple[float, float]) -> int:
        return changed(point[0], points[-1][0], (point[1], points[-1][1]))

    if not any(rate for rate, _ in points) and not result["success"]:
        findings.append("No episode ever succeeded.")
    elif is_rising(result):
        findings.append(
            "Success was still rising at the end, so an interface that is quicker to learn would do better."
        )
    elif len(points) > 1 and since(max(points)) < 0 and points[-1][0] < max(points)[0] - 0.1:
        findings.append("Success fell as training went on.")
    elif len(points) > 2 and result["success"] < 0.9 and not since(points[-3]):
        findings.append("Success had levelled off.")
    if (total := result["terms"].get("(total)")) and len(points) > 1 and points[-1][0] < MOST and since(points[0]) <= 0:
        (first, *_, last), (low, high) = total["curve"], total["range"]
        if last - first > 0.01 * (high - low):
            findings.append("The reward rose and success did not.")
    if max(result["by_seed"]) - min(result["by_seed"]) > 0.25:
        findings.append("The seeds disagree, so learning is fragile.")
    return findings


def _on_failures(result: Row) -> list[str]:
    if not (failed := result["failures"]):
        return []
    findings = []
    if early := failed["ended_early"]:
        findings.append(
            f"{early:.0%} of the failed episodes ended early, at a median of {failed['early_step']:g} steps."
        )
    if early < 1:
        findings.append(f"{1 - early:.0%} of the failed episodes used all their steps.")
    if failed["idle"] > MOST:
        findings.append(f"In {failed['idle']:.0%} of their steps, the action changed nothing.")
    if failed["at_bounds"] > MOST:
        findings.append(f"{failed['at_bounds']:.0%} of their actions were at a bound.")
    has_both = min(failed["episodes"], failed["successes"]) >= LEAST_EPISODES
    if result["terms"] and has_both and failed["reward"] > failed["success_reward"]:
        findings.append(
            f"A failed episode was paid more than a successful one: {failed['reward']:.3g} against "
            f"{failed['success_reward']:.3g} in all."
        )
    return findings


def _on_the_program(result: Row) -> list[str]:
    terms, findings = {name: term for name, term in result["terms"].items() if name != "(total)"}, []
    for name, term in terms.items():
        if term["range"] == [0, 0]:
            findings.append(f"The term '{name}' was always zero.")
        elif len(terms) > 1 and term["share"] > 0.9:
            findings.append(f"The term '{name}' is {term['share']:.0%} of the reward's magnitude.")
    if constant := result["constant_entries"]:
        findings.append(f"Entries of the observation that never changed: {len(constant)}, among them {constant[:8]}.")
    return findings


def last_states(result: Row) -> list[str]:
    """Where the failed episodes began and ended."""
    fields = (result["failures"] or {}).get("fields", {})

    def shown(values: list[float]) -> str:
        return ", ".join(f"{value:.3g}" for value in values)

    lines = [f"- `{name}`: from {shown(first)} to {shown(last)}" for name, (first, last) in fields.items()]
    return ["The medians of the failed episodes' first and last states:", *lines] if lines else []
