"""The best programs' run-off, and the winner, measured again on seeds that neither used, and exported."""

import json
from dataclasses import replace

import numpy as np

from etude.discovery.arena import Arena
from etude.discovery.assessment import Assessor
from etude.discovery.candidates import Candidate
from etude.discovery.episodes import Acting, play
from etude.discovery.export import interface_file
from etude.discovery.folder import SearchFolder
from etude.discovery.interface import Interface
from etude.discovery.picture import save_animation, save_picture
from etude.discovery.policy import Policies
from etude.discovery.programs import Program, Rejected
from etude.discovery.rates import compared, rate_interval
from etude.discovery.simulators.worlds import Fields
from etude.discovery.training import Curves, train
from etude.errors import EtudeError
from etude.runs.comparison import estimate
from etude.types import Row
from etude.utils.console import note
from etude.utils.files import replacing, write_text
from etude.utils.seeds import derive_seed


def shifted_arena(arena: Arena, physics: str) -> Arena | None:
    if arena.task.shifted is None:
        return None
    shifted = Arena(arena.task.shifted, physics)
    own, other = ((one.layout, one.actions.size, one.actions.start, one.actions.counts) for one in (arena, shifted))
    if own != other:
        raise EtudeError("The task's `shifted` variant must have the same fields and actions as the task.")
    return shifted


def pick_winner(assessor: Assessor, shifted: Arena | None, folder: SearchFolder, history: list[Candidate]) -> Row:
    """Train the best candidate again and export it. result.json is written last, so that it vouches for the rest."""
    config, arena = assessor.config, assessor.arena
    earlier = folder.read_result()
    earlier = earlier if earlier.get("untrained") == assessor.baselines else {}
    ranked, run_off = _after_run_off(assessor, history, earlier.get("run_off", {}))
    about = {
        "task": config.task.use,
        "mode": config.search.mode,
        "candidates": len(history),
        "failures": sum(candidate.result is None for candidate in history),
        "controllers": [candidate.number for candidate in history if candidate.is_controller],
        "run_off": run_off,
        "proposers": list(dict.fromkeys(candidate.origin for candidate in history)),
        "tokens": sum(candidate.tokens for candidate in history),
        "untrained": assessor.baselines,
    }
    earlier = earlier if len(earlier.get("by_seed", ())) == config.search.final_seeds else {}
    for best in [Candidate(0, None, "")] if config.search.mode == "sparse" else ranked:
        if earlier.get("winner") == best.number:
            result: Row = earlier | about
            break
        baseline = earlier.get("baseline") or _baseline(assessor, shifted)
        earlier = {"baseline": baseline}
        note(f"Training {f'candidate {best.number}' if best.number else 'it'} on fresh seeds.")
        program = Program(best.source, config.search.mode)
        try:
            with assessor.validated(program) as interface:
                result = _measure(assessor, shifted, interface, folder) | about
        except Rejected as rejection:
            note(f"It failed there: {rejection}")
            continue
        write_text(folder.interface, interface_file(assessor.whole_source(program), arena, not assessor.sparse))
        verdict = baseline and compared(result["by_seed"], baseline["by_seed"], config.search.episodes)
        result |= {"winner": best.number, "search_success": best.success, "controller": best.is_controller}
        result |= {"baseline": baseline, "against_baseline": verdict}
        break
    else:
        raise EtudeError(_why_none_wins(folder, history))
    write_text(folder.result, json.dumps(result, indent=2) + "\n")
    return result


def _why_none_wins(folder: SearchFolder, history: list[Candidate]) -> str:
    advice = "Let the search go on for longer, or with another proposer."
    if barred := [str(candidate.number) for candidate in history if candidate.is_barred]:
        return (
            f"No candidate can win: the only ones that work ({', '.join(barred)}) are controllers, which solve the "
            f"task themselves and show the agent the action to copy. {advice} To accept one, set "
            "search.controllers=allow."
        )
    return (
        f"None of the {len(history)} candidates works, so there is nothing to export. {folder.candidates.path} "
        f"has the reasons. {advice}"
    )


def _after_run_off(assessor: Assessor, history: list[Candidate], known: Row) -> tuple[list[Candidate], Row]:
    """The candidates that may win, the best first, and the finalists' figures by number. `known` has earlier ones."""
    search = assessor.config.search
    allowed = (c for c in history if c.result and not (c.is_controller and search.controllers == "bar"))
    ranked = sorted(allowed, key=lambda candidate: -candidate.merit)
    finalists = [
        candidate
        for candidate, result in ((c, c.result or {}) for c in ranked[: search.finalists])
        if result["stage"] == "full"
        and compared(result["by_seed"], (ranked[0].result or {})["by_seed"], search.episodes) != "worse"
    ]
    if len(finalists) < 2:
        return ranked, {}
    figures: Row = {}
    for candidate in finalists:
        if (key := str(candidate.number)) not in known:
            note(f"Run-off: training candidate {key} on other seeds.")
        try:
            figures[key] = known[key] if key in known else _run_off(assessor, candidate)
        except Rejected as rejection:
            note(f"It failed there: {rejection}")
            figures[key] = None
    finalists.sort(key=lambda c: -(figures[str(c.number)] or {"merit": -np.inf})["merit"])
    return finalists + [candidate for candidate in ranked if candidate not in finalists], figures


def _run_off(assessor: Assessor, candidate: Candidate) -> Row:
    with assessor.validated(Program(candidate.source, assessor.config.search.mode)) as interface:
        result = assessor.full_run(interface, "run-off")[0]
    return {"success": result["success"], "merit": replace(candidate, result=result).merit}


def _fresh_run(
    assessor: Assessor, shifted: Arena | None, interface: Interface, sparse: bool
) -> tuple[Row, Policies, Curves]:
    arena, ppo, search = assessor.arena, assessor.config.ppo, assessor.config.search
    seed = derive_seed(assessor.config.seed, "fresh")
    policies, curves = train(arena, interface, ppo, ppo.steps, search.final_seeds, seed, sparse)

    def evaluated(where: Arena) -> Row:
        actor = Acting(where, interface, policies, seed)
        figures = play(where, actor, search.final_seeds, ppo.envs, search.episodes, derive_seed(seed)).summary()
        rates = figures["by_seed"]
        return figures | {"margin": estimate(rates)["margin"], "interval": rate_interval(rates, search.episodes)}

    return evaluated(arena) | {"shifted": evaluated(shifted) if shifted else None}, policies, curves


def _baseline(assessor: Assessor, shifted: Arena | None) -> Row | None:
    """An agent's figures with the task's own reward. For a task that has no other, that is success alone."""
    try:
        if assessor.arena.own_space is not None:
            from etude.discovery.baseline import OwnInterface

            note("Training on the environment's own observation and reward, for a baseline.")
            return _fresh_run(assessor, shifted, OwnInterface(assessor.arena), sparse=False)[0]
        if (search := assessor.config.search).mode == "sparse":
            return None
        note("Training on the raw state and success alone, for a baseline.")
        config = assessor.config.model_copy(update={"search": search.model_copy(update={"mode": "sparse"})})
        with (raw := Assessor(assessor.arena, config)).validated(Program("", "sparse")) as interface:
            return _fresh_run(raw, shifted, interface, sparse=True)[0] | {"is_sparse": True}
    except Rejected as reason:
        note(f"There is no baseline. {reason}")
        return None


def _measure(assessor: Assessor, shifted: Arena | None, interface: Interface, folder: SearchFolder) -> Row:
    arena = assessor.arena
    result, policies, curves = _fresh_run(assessor, shifted, interface, assessor.sparse)
    # Chosen by its training, so that its own figure above is not one that it was selected on.
    chosen = int((curves.successes[-2:].sum(0) / np.maximum(1, curves.episodes[-2:].sum(0))).argmax())
    states = _episode(arena, interface, policies, chosen, assessor.config.ppo.envs)
    folder.result.unlink(missing_ok=True)
    with replacing(folder.policy) as partial, partial.open("wb") as file:
        np.savez(file, allow_pickle=False, **policies.arrays(chosen))
    save_animation(folder.animation, arena, states, save_picture(folder.picture, arena, states))
    return result | {"policy_success": result["by_seed"][chosen], "observation_size": interface.size}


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
