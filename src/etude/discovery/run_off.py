"""The run-off: the programs that are close to the best train again on other seeds, which takes out some luck."""

import math
from dataclasses import replace

from etude.discovery.archive import Archive
from etude.discovery.assessment import Assessor
from etude.discovery.candidates import GIVEN, OWN, Candidate
from etude.discovery.programs import Rejected
from etude.discovery.rates import compared
from etude.types import Row
from etude.utils.console import note


def after_run_off(assessor: Assessor, archive: Archive, known: Row) -> tuple[list[int], Row]:
    """The numbers of the candidates that may win, the best first, and the finalists' figures. `known` has earlier ones.

    Candidate 0 is always among the numbers.
    """
    search = assessor.config.search
    allowed = (c for c in archive.everyone if c.result and not (c.is_controller and search.controllers == "bar"))
    ranked = sorted(allowed, key=lambda candidate: -candidate.merit)
    finalists = [
        candidate
        for place, (candidate, result) in enumerate((c, c.result or {}) for c in ranked)
        if place < search.finalists or (candidate.way in (OWN, GIVEN) and search.finalists > 1)
        if result["stage"] == "full"
        and compared(result["by_seed"], (ranked[0].result or {})["by_seed"], search.episodes) != "worse"
    ]
    keys = {str(candidate.number): candidate for candidate in finalists} if finalists[1:] else {}
    figures = {key: known[key] if key in known else _run_off(assessor, candidate) for key, candidate in keys.items()}
    leaders = sorted(figures, key=lambda key: -(figures[key] or {"merit": -math.inf})["merit"])
    return list(dict.fromkeys([*map(int, leaders), *(candidate.number for candidate in ranked), 0])), figures


def _run_off(assessor: Assessor, candidate: Candidate) -> Row | None:
    note(f"Run-off: training candidate {candidate.number} on other seeds.")
    try:
        with assessor.validated(assessor.program_of(candidate)) as interface:
            result = assessor.full_run(interface, "run-off")[0]
    except Rejected as rejection:
        note(f"It failed there: {rejection}")
        return None
    note(f"It had {result['success']:.1%} there.")
    return {"success": result["success"], "merit": replace(candidate, result=result).merit}
