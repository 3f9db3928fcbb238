"""The best program is measured again on fresh seeds, and exported unless the task's own does as well there."""

import json
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from etude.discovery.archive import Archive
from etude.discovery.arena import Arena
from etude.discovery.assessment import Assessor
from etude.discovery.episodes import Acting, play
from etude.discovery.export import interface_file
from etude.discovery.folder import SearchFolder
from etude.discovery.interface import Interface, pay_of
from etude.discovery.picture import save_animation, save_picture
from etude.discovery.policy import Policies
from etude.discovery.programs import Program, Rejected
from etude.discovery.rates import compared, rate_interval
from etude.discovery.run_off import after_run_off
from etude.discovery.simulators.worlds import Array, Fields
from etude.discovery.training import train
from etude.errors import EtudeError
from etude.runs.comparison import estimate
from etude.types import Row
from etude.utils.console import note
from etude.utils.files import replacing, write_text
from etude.utils.seeds import derive_seed


@dataclass(frozen=True)
class Trial:
    """A program's training on fresh seeds."""

    program: Program
    figures: Row
    policy: dict[str, Array]
    episode: list[Fields]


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
    search, trial = assessor.config.search, cache(partial(_trial, assessor, shifted))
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


def _trial(assessor: Assessor, shifted: Arena | None, program: Program, name: str) -> Trial | None:
    note(f"Training {name} on fresh seeds.")
    try:
        with assessor.validated(program) as interface:
            return _on_fresh_seeds(assessor, shifted, program, interface)
    except Rejected as rejection:
        note(f"It failed there: {rejection}")
        return None


def _on_fresh_seeds(assessor: Assessor, shifted: Arena | None, program: Program, interface: Interface) -> Trial:
    arena, ppo, search = assessor.arena, assessor.config.ppo, assessor.config.search
    seed = derive_seed(assessor.config.seed, "fresh")
    policies, curves = train(arena, interface, ppo, ppo.steps, search.final_seeds, seed)

    def evaluated(where: Arena) -> Row:
        actor = Acting(where, interface, policies, seed)
        figures = play(where, actor, search.final_seeds, ppo.envs, search.episodes, derive_seed(seed)).summary()
        rates = figures["by_seed"]
        return figures | {"margin": estimate(rates)["margin"], "interval": rate_interval(rates, search.episodes)}

    figures: Row = evaluated(arena.alone()) | {"shifted": evaluated(shifted) if shifted else None}
    figures["conditions"] = evaluated(arena) if arena.task.conditions else None
    # Chosen by its training, so that its own figure above is not one that it was selected on.
    chosen = int((curves.successes[-2:].sum(0) / np.maximum(1, curves.episodes[-2:].sum(0))).argmax())
    figures |= {"policy_success": figures["by_seed"][chosen], "observation_size": interface.size}
    episode = _episode(arena.alone(), interface, policies, chosen, ppo.envs)
    return Trial(program, figures, policies.arrays(chosen), episode)


def _episode(arena: Arena, interface: Interface, policies: Policies, chosen: int, envs: int) -> list[Fields]:
    """The states of the first episode that the chosen policy plays, whether it succeeds or not."""
    actor, worlds, index = Acting(arena, interface, policies, 0), arena.open(policies.seeds * envs, 0), chosen * envs
    first = worlds.reset()
    states, actions = [{name: values[index].copy() for name, values in first.items()}], actor(None, None, first)
    while True:
        step = worlds.step(actions)
        states.append({name: values[index].copy() for name, values in step.after.items()})
        if step.ended[index]:
            return states
        actions = actor(actions, step, step.current)
