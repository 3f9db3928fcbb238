"""The loop: choose a parent, ask for a program, assess it, and file it."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path

import numpy as np

from etude.discovery.archive import Archive
from etude.discovery.assessment import Assessment, Assessor
from etude.discovery.candidates import REFUSED, Candidate
from etude.discovery.folder import SearchFolder
from etude.discovery.halving import bars
from etude.discovery.programs import MAX_PROGRAM_CHARS, Outline, Program, Rejected, source_in
from etude.discovery.prompts import Prompts
from etude.discovery.proposers.types import MAX_REPLY_BYTES, Proposer, Reply, Request
from etude.discovery.report import write_search_report
from etude.runs.pages import Refresher
from etude.runs.trackers import Trackers
from etude.utils.console import note
from etude.utils.seeds import derive_seed

ATTEMPTS = 2
CUT_OFF = "\nThe reply was cut off, by proposer.max_tokens or the server's own limit."


def _twin(outlines: dict[int, Outline], program: Program) -> int:
    """The number of an earlier candidate that the program resembles, or 0."""
    outline = program.outline()
    return next((number for number, other in outlines.items() if outline.resembles(other)), 0)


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
    """The search loop. With several workers, a candidate is prompted once the one `search.workers` before is recorded.

    So nothing depends on which worker is quicker, and a resumed search asks what an unbroken one would.
    """

    def __init__(
        self, assessor: Assessor, folder: SearchFolder, assess: Callable[[str, list[float]], Assessment]
    ) -> None:
        self._assessor, self._config = assessor, assessor.config
        self._folder = folder
        self._assess = assess
        self._outlines: dict[int, Outline] = {}
        """The outlines of the programs that were trained, by candidate number."""
        self.archive = Archive()
        self._proposer = make_proposer(assessor, folder)

    def run(self) -> None:
        recorded, search = self._folder.read_candidates(), self._config.search
        history, prompts = self.archive.history, Prompts(self._assessor)
        if recorded:
            note(f"Resuming after candidate {len(recorded)}.")
        note(f"Programs come from {self._proposer.origin}.")
        untrained = self._assessor.untrained
        doubt = " There is little to search for: is `success` right?" if untrained > 0.9 else ""
        note(f"An untrained policy succeeds in {untrained:.1%} of episodes.{doubt}")
        planned, begun = dict[int, Callable[[], Candidate]](), dict[int, Callable[[], Candidate]]()
        refresh = Refresher(partial(write_search_report, self._folder))
        with ThreadPool(search.workers) as threads, closing(Trackers(self._config, len(recorded) + 1)) as trackers:
            while (reason := self._why_it_is_over()) is None or len(history) < len(recorded):
                number = len(history) + 1
                for ahead in range(max(number, len(recorded) + 1), min(number + search.workers, search.iterations + 1)):
                    if ahead not in planned:
                        planned[ahead] = self._plan(ahead, prompts)
                if number <= len(recorded):
                    self._add_to_archive(recorded[number - 1])
                    continue
                for ahead in sorted(planned.keys() - begun.keys()):
                    begun[ahead] = threads.apply_async(planned[ahead]).get if search.workers > 1 else planned[ahead]
                del planned[number]
                self._add_to_archive(candidate := begun.pop(number)())
                trackers.on_log(self._folder.add_candidate(history))
                refresh()
                note(f"candidate {number}/{search.iterations}: {self._describe(candidate)}")
        if refused := sum(candidate.is_refused for candidate in history):
            note(f"{refused} of {len(history)} candidates were lost, since the server refused their prompts.")
        note(reason)

    def _why_it_is_over(self) -> str | None:
        search, history, elites = self._config.search, self.archive.history, self.archive.elites()
        budget = self._config.proposer.token_budget
        if search.target and elites and elites[0].fitness >= 0 and (elites[0].success or 0) >= search.target:
            return f"Candidate {elites[0].number} reached search.target."
        if budget and sum(candidate.tokens for candidate in history) >= budget:
            return "proposer.token_budget is spent. Raise it to go on."
        return (
            "All candidates are tried. Raise search.iterations for more." if len(history) >= search.iterations else None
        )

    def _plan(self, number: int, prompts: Prompts) -> Callable[[], Candidate]:
        """A function that makes candidate `number`. Its parent, prompt and bars come from the archive as it is now."""
        mode, rng = self._config.search.mode, np.random.default_rng(derive_seed(self._config.seed, "parent", number))
        parent = None if mode == "independent" else self.archive.parent(rng)
        prompt = prompts.fresh() if mode == "independent" else prompts.with_feedback(self.archive, parent, rng)
        to_reach = bars(self.archive.history) if self._config.search.halving else []
        return partial(self._make, number, parent, prompt, prompts, partial(_twin, dict(self._outlines)), to_reach)

    def _make(
        self,
        number: int,
        parent: Candidate | None,
        prompt: str,
        prompts: Prompts,
        twin_of: Callable[[Program], int],
        to_reach: list[float],
    ) -> Candidate:
        mode, tokens, seconds = self._config.search.mode, 0, 0.0
        error: str | None
        for attempt in range(1, ATTEMPTS + 1):
            reply = self._ask(Request(f"{number:04d}-{attempt}", prompt, parent, lambda program: not twin_of(program)))
            if reply.refusal:
                source, result, error = "", None, f"{REFUSED} ({reply.refusal})."
                break
            started, source = time.perf_counter(), source_in(reply.text[:MAX_REPLY_BYTES], mode)
            try:
                if twin := twin_of(Program(source, mode)):
                    raise Rejected(f"It is nearly the same as candidate {twin}, which was tried. Change more.")
                assessment = self._assess(source, to_reach)
            except Rejected as rejection:
                assessment = Assessment(error=str(rejection))
            result, error = assessment.result, assessment.error
            tokens, seconds = tokens + reply.tokens, seconds + time.perf_counter() - started
            if assessment.valid:
                break
            error = f"{error}{CUT_OFF if reply.cut_off else ''}"
            prompt = prompts.retry(prompt, source, error)
        source, origin = source[:MAX_PROGRAM_CHARS], self._proposer.origin
        return Candidate(number, parent.number if parent else None, source, result, error, origin, tokens, seconds)

    def _ask(self, request: Request) -> Reply:
        if saved := self._folder.saved_reply(request):
            return saved
        self._folder.save_prompt(request)
        reply = self._proposer.propose(request)
        if not reply.refusal:
            self._folder.save_reply(request, reply)
        return reply

    def _add_to_archive(self, candidate: Candidate) -> None:
        self.archive.add(candidate)
        if candidate.result:
            self._outlines[candidate.number] = Program(candidate.source, self._config.search.mode).outline()

    def _describe(self, candidate: Candidate) -> str:
        if candidate.result is None:
            return f"failed: {(candidate.error or '').strip().splitlines()[-1]:.160}"
        run = "" if candidate.result["stage"] == "full" else f", stopped after {candidate.result['steps']:,} steps"
        label = ", but it is a controller" + ", and cannot win" * candidate.is_barred if candidate.is_controller else ""
        best = self.archive.elites()[0]
        leader = "" if best.is_barred else f"; best {best.success:.1%}"
        return f"{candidate.success:.1%}{run}{label} ({candidate.seconds:.0f} s){leader}"
