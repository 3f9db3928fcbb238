"""The loop: keep several candidates under way, and record them in order."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from pathlib import Path

from etude.config import Settings
from etude.discovery.archive import Archive
from etude.discovery.assessment import Assessor
from etude.discovery.candidates import Candidate
from etude.discovery.folder import SearchFolder
from etude.discovery.making import ATTEMPTS, Maker
from etude.discovery.proposers.types import CHARS_PER_TOKEN, Proposer
from etude.discovery.report import write_search_report
from etude.discovery.strategy import Plan
from etude.discovery.workers import Workers, make_workers
from etude.runs.pages import Refresher
from etude.runs.trackers import Trackers
from etude.utils.console import note
from etude.utils.threads import in_thread


def make_proposer(assessor: Assessor, folder: SearchFolder) -> Proposer:
    settings = assessor.config.proposer
    if settings.kind == "openai":
        from etude.discovery.proposers.server import Server

        return Server(settings)

    from etude.discovery.proposers.command import Command
    from etude.discovery.proposers.mailbox import Mailbox
    from etude.discovery.proposers.mutator import Mutator

    if settings.kind == "folder":
        return Mailbox(Path(settings.folder).expanduser() if settings.folder else folder.path / "mailbox")
    return Command(settings) if settings.kind == "command" else Mutator(assessor)


class SearchLoop:
    """A candidate is planned once the one `search.in_flight` before it is recorded.

    So nothing depends on which worker is quicker, and a resumed search asks what an unbroken one would.
    """

    def __init__(self, assessor: Assessor, folder: SearchFolder, settings: Settings, given: Sequence[str]) -> None:
        """`given` has the sources of the user's own programs, which are the first candidates."""
        self._assessor, self._config, self._folder = assessor, assessor.config, folder
        self._settings, self._given = settings, given
        self._total = max(self._config.search.iterations, len(given))
        self._proposer = make_proposer(assessor, folder)
        self._under_way: dict[int, Future[Candidate]] = {}
        self.archive = Archive()

    def run(self) -> None:
        self.archive = self._folder.mended_archive()
        history = self.archive.history
        if history:
            note(f"Resuming after candidate {len(history)}.")
        if not (self._why_it_is_over() and (self.archive.own or self._folder.read_result())):
            with closing(self._proposer), closing(make_workers(self._assessor, self._settings)) as workers:
                self._search(workers)
        if refused := sum(candidate.is_refused for candidate in history):
            note(f"{refused} of {len(history)} candidates were lost, since the server refused their prompts.")
        note(self._why_it_is_over() or "")

    def _search(self, workers: Workers) -> None:
        note(f"Programs come from {self._proposer.origin}.")
        untrained = self._assessor.untrained
        doubt = " There is little to search for: is `success` right?" if untrained > 0.9 else ""
        note(f"An untrained policy succeeds in {untrained:.1%} of episodes.{doubt}")
        maker, archive = Maker(self._assessor, self._folder, self._proposer, workers, self._given), self.archive
        refresh = Refresher(partial(write_search_report, self._folder))
        with closing(Trackers(self._config, len(archive.history) + 1)) as trackers:
            while self._begin_more(maker, workers):
                workers.wait_until(self._has_news)
                archive.add(candidate := self._under_way.pop(min(self._under_way)).result())
                if row := self._folder.add_candidate(candidate, archive.history):
                    trackers.on_log(row)
                refresh()
                note(self._describe(candidate))

    def _begin_more(self, maker: Maker, workers: Workers) -> bool:
        """Begin as many candidates as there is room for, and return whether there is any to wait for."""
        while (number := self._next_number()) is not None:
            plan = self._folder.pending_plan(number) or maker.plan(number, self.archive)
            self._folder.save_pending(plan)
            self._under_way[number] = in_thread(self._make, maker, plan, self.archive.up_to(plan.seen))
            self._under_way[number].add_done_callback(workers.wake)
        return bool(self._under_way) and not (self.archive.own and self._has_reached_target())

    def _next_number(self) -> int | None:
        history = self.archive.history
        if not (self.archive.own or 0 in self._under_way):
            return 0
        number = max([len(history), *self._under_way]) + 1
        if len(self._under_way) >= self._config.search.window or number > self._total or self._why_it_is_over():
            return None
        return number if self._is_affordable(number - 1 - len(history)) else None

    def _is_affordable(self, asked: int) -> bool:
        """Whether some of the budget will be left, even if the `asked` candidates that are under way prove dear."""
        proposer = self._config.proposer
        if not proposer.token_budget or proposer.kind == "mutator":
            return True
        dearest = max([ATTEMPTS * proposer.prompt_chars / CHARS_PER_TOKEN, *(c.tokens for c in self.archive.history)])
        return self._tokens() + asked * dearest < proposer.token_budget

    def _make(self, maker: Maker, plan: Plan, archive: Archive) -> Candidate:
        """One that is finished before its turn is kept, so that a stop does not lose its training."""
        candidate = self._folder.pending_candidate(plan.number) or maker.make(plan, archive)
        self._folder.save_pending(candidate)
        return candidate

    def _has_news(self) -> bool:
        """Whether the next candidate is ready. A proposer's fault is raised without waiting for candidate 0."""
        if (number := min(self._under_way)) == 0 and 1 in self._under_way and self._under_way[1].done():
            self._under_way[1].result()
        return self._under_way[number].done()

    def _tokens(self) -> int:
        return sum(candidate.tokens for candidate in self.archive.history)

    def _has_reached_target(self) -> bool:
        target, best = self._config.search.target, next(iter(self.archive.elites()), None)
        return bool(target and best and best.fitness >= 0 and (best.success or 0) >= target)

    def _why_it_is_over(self) -> str | None:
        if self._has_reached_target():
            return f"Candidate {self.archive.elites()[0].number} reached search.target."
        if (budget := self._config.proposer.token_budget) and self._tokens() >= budget:
            return "proposer.token_budget is spent. Raise it to go on."
        is_over = len(self.archive.history) >= self._total
        return "All candidates are tried. Raise search.iterations for more." if is_over else None

    def _describe(self, candidate: Candidate) -> str:
        name = f"candidate {candidate.number}/{self._total}, {candidate.making}"
        spent = f"; {tokens:,} tokens so far" if (tokens := self._tokens()) else ""
        if candidate.result is None:
            return f"{name}: failed: {(candidate.error or '').strip().splitlines()[-1]:.160}{spent}"
        run = "" if candidate.result["stage"] == "full" else f", stopped after {candidate.result['steps']:,} steps"
        label = ", but it is a controller" + ", and cannot win" * candidate.is_barred if candidate.is_controller else ""
        best = self.archive.elites()[0]
        leader = "" if best.is_barred else f"; best {best.success:.1%}"
        return f"{name}: {candidate.success:.1%}{run}{label} ({candidate.seconds:.0f} s){leader}{spent}"
