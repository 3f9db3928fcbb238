"""The candidates and the result of an earlier search, in today's form."""

from collections.abc import Callable

from etude.types import Row

# Taken as the number of episodes in each fifth of training, where none was stored.
USUAL_EPISODES = 500


def upgraded_candidate(row: Row) -> Row:
    """A row of candidates.jsonl."""
    row = {"way": "edit" if row["parent"] else "fresh"} | row
    if not (result := row.get("result")):
        return row
    lacking: Row = {"rungs": [], "controller": None, "barred": False, "failures": None, "endings": {}}
    lacking["curve_episodes"] = [0 if rate is None else USUAL_EPISODES for rate in result["curve"]]
    return row | {"result": lacking | result}


def upgraded_result(result: Row, interval: Callable[[list[float]], list[float]]) -> Row:
    """The contents of result.json. `interval` gives a rate's interval from its value for each seed."""
    for figures in (result, result["shifted"], result.get("baseline"), (result.get("baseline") or {}).get("shifted")):
        if figures and "interval" not in figures:
            figures["interval"] = interval(figures["by_seed"])
    return {"run_off": {}, "controller": False, "baseline": None, "challenger": None, "conditions": None} | result
