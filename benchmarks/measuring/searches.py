"""Searches side by side, each in a process with one thread, and their winners on seeds that no search has used."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from multiprocessing import get_context
from pathlib import Path

from filelock import FileLock

from etude.config import read_settings
from etude.discovery.candidates import Candidate
from etude.discovery.folder import SearchFolder
from etude.discovery.job import discover_job
from etude.discovery.opening import assessing
from etude.discovery.rates import rate_interval
from etude.discovery.search import SearchLoop
from etude.discovery.trials import fresh_trial
from measuring.figures import Figure
from measuring.options import Options, cached
from measuring.results import digest

TINY = {"proposer.use": "mutator", "search.iterations": 1, "search.seeds": 1, "search.final_seeds": 1}
TINY |= {"search.episodes": 4, "ppo.envs": 4, "ppo.horizon": 4, "ppo.steps": 16, "ppo.short_steps": 0}
# Other searches share the cores, and no program should fail for that.
ONE_THREAD = {"search.workers": 1, "task.processes": 1, "search.compile_seconds": 600, "sandbox.seconds": 120}
# Added to a search's seed, for the seeds on which its winner is judged.
JUDGING = 1000


@dataclass(frozen=True)
class Search:
    folder: Path
    """The folder of its task and seed. Searches in different modes share what they can there."""
    settings: dict
    judges: int
    """How many policies a program is judged by."""

    @classmethod
    def of(cls, options: Options, task: str, recipe: str | None, settings: dict, judges: int) -> "Search":
        settings = (read_settings(recipe) if recipe else {}) | ONE_THREAD | settings
        settings |= (TINY if options.tiny else {}) | options.settings
        folder = options.out / f"{task}-{settings['seed']}"
        settings["out"] = str(folder / settings.get("search.mode", "joint"))
        return cls(folder, settings, 1 if options.tiny else judges)

    def shared(self, name: str, measure: Callable[[], dict]) -> dict:
        self.folder.mkdir(exist_ok=True)
        with FileLock(self.folder / f"{name}.lock"):
            return cached(self.folder / f"{name}.json", measure)


def side_by_side(options: Options, work: Callable[[Search], dict], searches: Iterable[Search]) -> list[dict]:
    os.environ.update(NPROC="1", PJRT_NPROC="1")
    with ProcessPoolExecutor(options.processes, get_context("spawn"), max_tasks_per_child=1) as pool:
        return list(pool.map(work, searches))


def judged(search: Search, source: str | None = None) -> dict:
    """The figures of a program, or of the task's own. One that cannot be trained never succeeds."""

    def measure() -> dict:
        seeds = {"seed": search.settings["seed"] + JUDGING, "search.final_seeds": search.judges}
        with assessing(search.settings | seeds) as assessor:
            shifted = assessor.arena.shifted(assessor.config.task.physics)
            trial = fresh_trial(assessor, shifted, assessor.program(source), "a winner")
        return trial.figures if trial else {"success": 0.0, "by_seed": [0.0], "interval": [0.0, 0.0], "measures": {}}

    return search.shared(f"judged-{digest(source) if source else 'own'}", measure)


def exported(search: Search) -> dict:
    """A whole search, with the figures of what it exports and of the task's own program."""
    result = search.shared(search.settings["search.mode"], lambda: discover_job(search.settings))
    archive = SearchFolder(Path(result["path"])).archive()
    winner = judged(search, archive[result["winner"]].source if result["winner"] else None)
    return {"winner": winner, "own": judged(search), "tried": _rates(archive.history)}


def leading(search: Search) -> dict:
    """A search without its run-off and export, with the figures of the best program that was proposed."""
    if search.settings["search.mode"] == "sparse":
        return {"winner": judged(search), "tried": []}
    folder = SearchFolder(Path(search.settings["out"]))
    with assessing(search.settings) as assessor, folder.claimed(assessor.config, assessor.arena.spaces(), {}, []):

        def own() -> dict:
            result = assessor.assess_program(None, cascade=False).result
            return asdict(Candidate(0, None, assessor.whole_source(assessor.own), result, None, "the task", way="own"))

        folder.add_candidate(Candidate(**search.shared("own", own)), [])
        (loop := SearchLoop(assessor, folder, search.settings, [])).run()
    allowed = [each for each in loop.archive.history if each.result and not each.is_barred]
    best = max(allowed, key=lambda candidate: candidate.fitness).source if allowed else None
    return {"winner": judged(search, best), "tried": _rates(loop.archive.history)}


def _rates(history: list[Candidate]) -> list[float]:
    return [0.0 if candidate.is_barred else candidate.success or 0.0 for candidate in history]


def in_percent(rates: list[float], episodes: int) -> Figure:
    """The mean of some rates of success, with its interval over them."""
    interval = [100 * end for end in rate_interval(rates, episodes)]
    return {"mean": 100 * sum(rates) / len(rates), "interval": interval, "values": [100 * rate for rate in rates]}
