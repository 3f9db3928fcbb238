"""The best program is measured again on fresh seeds, and exported unless the task's own does as well there."""

import json
from functools import cache, partial

import numpy as np

from etude.discovery.archive import Archive
from etude.discovery.arena import Arena
from etude.discovery.assessment import Assessor
from etude.discovery.export import interface_file
from etude.discovery.folder import SearchFolder
from etude.discovery.interface import pay_of
from etude.discovery.picture import save_animation, save_picture
from etude.discovery.programs import Program
from etude.discovery.rates import compared
from etude.discovery.run_off import after_run_off
from etude.discovery.trials import Trial, fresh_trial
from etude.errors import EtudeError
from etude.types import Row
from etude.utils.files import replacing, write_text


def pick_winner(assessor: Assessor, shifted: Arena | None, folder: SearchFolder, archive: Archive) -> Row:
    """Export the winner, and return the result. result.json is written last, so that it vouches for the rest."""
    config, history = assessor.config, archive.history
    earlier = folder.read_result()
    earlier = earlier if earlier.get("untrained") == assessor.baselines else {}
    ranked, run_off = after_run_off(assessor, archive, earlier.get("run_off", {}))
    about = {
        "task": config.task.use,
        "mode": config.search.mode,
        "candidates": len(history),
        "failures": sum(candidate.result is None for candidate in history),
        "controllers": [candidate.number for candidate in history if candidate.is_controller],
        "run_off": run_off,
        "proposers": list(dict.fromkeys(candidate.origin for candidate in history)),
        "tokens": folder.tokens(history),
        "untrained": assessor.baselines,
    }
    earlier = earlier if len(earlier.get("by_seed", ())) == config.search.final_seeds else {}
    if earlier and _still_stands(earlier, ranked[0], archive):
        result = earlier | about
    else:
        result = _export_best(assessor, shifted, folder, archive, ranked, earlier.get("baseline")) | about
    write_text(folder.result, json.dumps(result, indent=2) + "\n")
    return result


def _still_stands(earlier: Row, best: int, archive: Archive) -> bool:
    is_behind = earlier["winner"] and earlier["baseline"] and earlier["success"] <= earlier["baseline"]["success"]
    return bool((earlier["challenger"] or earlier)["winner"] == best and not (archive.own and is_behind))


def _export_best(
    assessor: Assessor,
    shifted: Arena | None,
    folder: SearchFolder,
    archive: Archive,
    ranked: list[int],
    known: Row | None,
) -> Row:
    """`ranked` has the candidates' numbers, the best first, and `known` the baseline's figures if it was measured."""
    search, trial = assessor.config.search, cache(partial(fresh_trial, assessor, shifted))
    own, own_name = assessor.own, "the task's own observation and reward"
    if search.mode == "sparse":  # A control, which is exported whatever it scores.
        winner = trial(Program("", "sparse"), "the raw state and success alone")
        baseline = known or (_as_baseline(trial(own, own_name)) if own.parts else None)
        return _export(assessor, folder, winner, baseline) | {"winner": 0, "search_success": None, "controller": False}

    baseline, challenger = known or _as_baseline(trial(own, own_name)), None
    for best in (archive[number] for number in ranked[: ranked.index(0)]):
        if not (found := trial(assessor.program_of(best), f"candidate {best.number}")):
            continue
        chosen = {"winner": best.number, "search_success": best.success, "controller": best.is_controller}
        if not baseline or found.figures["success"] > baseline["success"]:
            return _export(assessor, folder, found, baseline) | chosen
        challenger = chosen | found.figures
        break
    chosen = {"winner": 0, "search_success": archive.own.success if archive.own else None, "controller": False}
    return _export(assessor, folder, trial(own, own_name), baseline) | chosen | {"challenger": challenger}


def _as_baseline(trial: Trial | None) -> Row | None:
    return trial.figures | {"is_sparse": not trial.program.parts} if trial else None


def _export(assessor: Assessor, folder: SearchFolder, trial: Trial | None, baseline: Row | None) -> Row:
    if not trial:
        raise EtudeError(
            f"No program works, not even the task's own, so there is nothing to export. {folder.candidates.path} has "
            "the candidates' errors."
        )
    arena, figures = assessor.arena, trial.figures
    folder.result.unlink(missing_ok=True)
    with replacing(folder.policy) as unfinished, unfinished.open("wb") as file:
        np.savez(file, allow_pickle=False, **trial.policy)
    save_animation(folder.animation, arena, trial.episode, save_picture(folder.picture, arena, trial.episode))
    write_text(folder.interface, interface_file(assessor.whole_source(trial.program), arena, pay_of(trial.program)))
    verdict = baseline and compared(figures["by_seed"], baseline["by_seed"], assessor.config.search.episodes)
    return figures | {"baseline": baseline, "against_baseline": verdict, "challenger": None}
