"""report.html for a search."""

import base64

from etude.discovery.candidates import Candidate
from etude.discovery.folder import SearchFolder
from etude.runs.report import Chart, write_page
from etude.types import Row


def write_search_report(folder: SearchFolder, history: list[Candidate], elites: list[Candidate], result: Row) -> None:
    rows = folder.read_metrics()
    steps = [row["step"] for row in rows]
    progress = [
        {"x": steps, "y": [row["success"] for row in rows], "name": "each candidate", "mode": "markers"},
        {"x": steps, "y": [row["best_success"] for row in rows], "name": "the best so far", "mode": "lines"},
    ]
    results = [own.result for own in elites if own.result]
    cells = {"x": [own["observation_size"] for own in results], "y": [own["reward_nodes"] for own in results]}
    labels = [f"#{own.number}: {own.success:.0%}" for own in elites]
    archive = [cells | {"text": labels, "name": "elites", "mode": "markers+text", "textposition": "top center"}]
    charts: list[Chart] = [
        ("Success", "candidate", progress),
        ("The archive: reward's nodes", "observation size", archive),
    ]
    by_number = {own.number: own for own in history}
    lineage = [by_number[result["winner"]]] if result["winner"] else []
    while lineage and lineage[-1].parent:
        lineage.append(by_number[lineage[-1].parent])
    picture = base64.b64encode(folder.picture.read_bytes()).decode() if folder.picture.exists() else None
    write_page(
        folder.report,
        "search",
        charts if rows else [],
        result=result,
        lineage=lineage,
        history=history,
        picture=picture,
    )
