"""report.html for a search. It needs none of the discovery extra."""

import base64
from difflib import unified_diff
from pathlib import Path

from etude.discovery.archive import Archive
from etude.discovery.candidates import FIRST_POWER, SIZE_STEP, Candidate
from etude.discovery.folder import SearchFolder, metric_rows
from etude.runs.pages import Chart, write_page
from etude.types import Row

# Of the latest candidates, besides the winner's ancestors, so that a long search's page stays small.
CHANGES_SHOWN = 200
VERDICTS = {"better": "beats", "worse": "is worse than", "unclear": "does not clearly beat"}
BASELINES = {
    False: "the environment's own observation and reward",
    True: "the raw state with the task's own reward, which is success alone",
}
TONES = {"better": "good", "worse": "bad", "unclear": "plain"}
AGAINST_UNTRAINED = {"better": "is clearly above", "worse": "is clearly below", "unclear": "is within noise of"}
UNTRAINED = {"random": "random actions", "still": "standing still"}
FOUND = {
    "joint": "a reward and an observation of size {}",
    "observation": "an observation of size {}",
    "reward": "a reward for the raw state",
}


def rate_text(figures: Row) -> str:
    low, high = figures["interval"]
    return f"{figures['success']:.1%} ({low:.1%} to {high:.1%})"


def conclusion(result: Row) -> str:
    """What won the search, and how it stands against the task's own reward. The terminal and the page both say it."""
    shift = f"; under shift, {result['shifted']['success']:.1%}" if result["shifted"] else ""
    varied = f"; over all its conditions, {result['conditions']['success']:.1%}" if result["conditions"] else ""
    success = f"Success on fresh seeds is {rate_text(result)}{varied}{shift}."
    if result["by_seed"][1:] and "policy_success" in result:
        success += f" The exported policy alone had {result['policy_success']:.1%}."
    if not result["winner"] and result["mode"] != "sparse":
        return _nothing_won(result, success)
    if result["mode"] == "sparse":
        text = f"Nothing was searched for: the agent saw the raw state, and was paid for success alone. {success}"
    else:
        found = FOUND.get(result["mode"], FOUND["joint"]).format(result["observation_size"])
        outcome = "was exported without a clear lead" if result.get("against_baseline") == "unclear" else "won"
        text = f"Candidate {result['winner']} of {result['candidates']} {outcome}, with {found}. {success}"
    if result["controller"]:
        text += " The winner is a controller: the agent only copies its action."
    if baseline := result["baseline"]:
        own = f"{BASELINES[baseline.get('is_sparse', False)]}, at {rate_text(baseline)}"
        gap = f"{100 * (result['success'] - baseline['success']):+.1f} points"
        noise = "within" if result["against_baseline"] == "unclear" else "beyond"
        text += f" It {VERDICTS[result['against_baseline']]} the baseline: {own}."
        return f"{text} The difference is {gap}, which is {noise} noise."
    if untrained := _untrained(result):
        name, verdict = untrained
        rate = result["untrained"][name]["success"]
        text += f" Its success {AGAINST_UNTRAINED[verdict]} {UNTRAINED[name]}, at {rate:.1%}."
    if result["mode"] != "sparse":
        text += (
            " No baseline was trained: search.mode=sparse, in a new `out`, shows what an agent learns from the task's "
            "own reward, which is success alone."
        )
    return text


def _nothing_won(result: Row, success: str) -> str:
    own = BASELINES[result["baseline"].get("is_sparse", False)]
    text = f"No candidate beat {own}, so that is what was exported. {success}"
    if best := result["challenger"]:
        text += f" The best of {result['candidates']}, candidate {best['winner']}, had {rate_text(best)}."
    if failures := result["failures"]:
        text += f" {failures} of {result['candidates']} failed, and candidates.jsonl has the reasons."
    if barred := result["controllers"]:
        text += f" Controllers ({', '.join(map(str, barred))}) win only with search.controllers=allow."
    return text


def _untrained(result: Row) -> tuple[str, str] | None:
    """The better of the policies that were not trained, and whether the winner's interval is above or below it."""
    if not (rates := {name: figures["success"] for name, figures in result["untrained"].items()}):
        return None
    name, (low, high) = max(rates, key=rates.__getitem__), result["interval"]
    return name, "better" if low > rates[name] else "worse" if high < rates[name] else "unclear"


def _change(candidate: Candidate, parent: Candidate | None) -> list[str]:
    """The lines of a candidate's diff from its parent, or without one, of its source."""
    if not parent:
        return [f" {line}" for line in candidate.source.splitlines()]
    return list(unified_diff(parent.source.splitlines(), candidate.source.splitlines(), lineterm="", n=2))[2:]


def write_search_report(folder: SearchFolder, path: Path | None = None) -> None:
    archive = folder.archive()
    history, trained = archive.history, [candidate for candidate in archive.everyone if candidate.result]
    result = folder.read_result()
    if result and result["candidates"] != len(history):
        result = {}  # The search has gone on since.
    by_number = {candidate.number: candidate for candidate in archive.everyone}
    best = (
        by_number.get(result["winner"])
        if result
        else max((c for c in trained if not c.is_barred), key=lambda candidate: candidate.fitness, default=None)
    )
    lineage = [best] if best else []
    while lineage and lineage[-1].parent is not None:
        lineage.append(by_number[lineage[-1].parent])
    charts = [
        Chart("Success", "candidate", _progress(history), shares=True),
        Chart("The archive: each cell's best", "entries in the observation", _map(trained), "nodes in the reward"),
        Chart("Lineage", "candidate", _family(trained, lineage), shares=True),
    ]
    file = folder.animation if folder.animation.exists() else folder.picture
    picture = (
        result and file.exists() and f"image/{file.suffix[1:]};base64,{base64.b64encode(file.read_bytes()).decode()}"
    )
    shown = {*lineage, *archive.everyone[-CHANGES_SHOWN:]}
    changes = {c.number: _change(c, None if c.parent is None else by_number[c.parent]) for c in shown}
    values: Row = {"result": result, "lineage": lineage, "archive": archive, "picture": picture, "changes": changes}
    values |= {"rate_text": rate_text, "conclusion": result and conclusion(result)}
    values["tone"] = TONES.get(result.get("against_baseline") or "", "plain")
    write_page(path or folder.report, "search", charts if trained else [], 380, name=folder.path.name, **values)


def _progress(history: list[Candidate]) -> list[Row]:
    rows, numbers = metric_rows(history), [candidate.number for candidate in history]
    return [
        {"x": numbers, "y": [row["success"] for row in rows], "name": "each candidate", "mode": "markers"},
        {"x": numbers, "y": [row["best_success"] for row in rows], "name": "the best so far", "mode": "lines"},
    ]


def _map(trained: list[Candidate]) -> list[Row]:
    elites = Archive(trained).cells
    columns, rows = (range(2 + max((cell[axis] for cell in elites), default=0)) for axis in (0, 1))
    grid = [[elites.get((column, row)) for column in columns] for row in rows]
    return [
        {
            "type": "heatmap",
            "name": "success",
            "x": [f"{column * SIZE_STEP + 1}-{(column + 1) * SIZE_STEP}" for column in columns],
            "y": [f"{1 << FIRST_POWER + row if row else 0}-{(2 << FIRST_POWER + row) - 1}" for row in rows],
            "z": [[candidate and candidate.success for candidate in line] for line in grid],
            "text": [
                [f"#{candidate.number}: {candidate.success:.0%}" if candidate else "" for candidate in line]
                for line in grid
            ],
            "texttemplate": "%{text}",
            "colorscale": "Viridis",
            "colorbar": {"tickformat": ".0%"},
        }
        | {"zmin": 0, "zmax": 1, "xgap": 2, "ygap": 2}
    ]


def _family(trained: list[Candidate], lineage: list[Candidate]) -> list[Row]:
    by_number = {candidate.number: candidate for candidate in trained}
    links = [end for c in trained if c.parent is not None for end in (by_number[c.parent], c, None)]

    def trace(name: str, points: list[Candidate | None], colour: str) -> Row:
        places = {
            "x": [candidate and candidate.number for candidate in points],
            "y": [candidate and candidate.success for candidate in points],
        }
        return places | {"name": name, "mode": "lines+markers", "line": {"color": colour}}

    return [trace("parent and child", links, "#bbb"), trace("the best one's line", [*lineage], "#d62728")]
