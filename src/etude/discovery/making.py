"""From a plan to a candidate: ask for a program or tune one, and have it assessed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from etude.discovery.archive import Archive
from etude.discovery.assessment import Assessor
from etude.discovery.candidates import FRESH, GIVEN, OWN, REFUSED, TUNE, Candidate
from etude.discovery.edits import lesson_in, program_in
from etude.discovery.folder import SearchFolder
from etude.discovery.halving import bars
from etude.discovery.programs import MAX_PROGRAM_CHARS, Outline, Program, Rejected
from etude.discovery.prompts import Prompts
from etude.discovery.proposers.types import MAX_REPLY_BYTES, Proposer, Reply, Request
from etude.discovery.strategy import Plan, choose
from etude.discovery.tuning import tuned
from etude.discovery.workers import Workers
from etude.utils.seeds import derive_seed

ATTEMPTS, TUNING_DRAWS = 2, 20
CUT_OFF = "\nThe reply was cut off, by proposer.max_tokens or the server's own limit."


class Maker:
    """Makes candidates, in as many threads as call it. Each depends only on its plan and the archive that it sees."""

    def __init__(
        self, assessor: Assessor, folder: SearchFolder, proposer: Proposer, workers: Workers, given: Sequence[str]
    ) -> None:
        self._assessor, self._search = assessor, assessor.config.search
        self._folder, self._proposer, self._workers, self._given = folder, proposer, workers, given
        self._prompts, self._is_blind = Prompts(assessor), self._search.mode == "independent"
        self._outline = cache(self._outline_of)

    def plan(self, number: int, archive: Archive) -> Plan:
        plan = Plan(number, len(archive.history) or (0 if archive.own else -1))
        if number <= len(self._given):
            return replace(plan, way=GIVEN if number else OWN)
        if self._is_blind:
            return plan
        way, parent = choose(archive, self._assessor.mark, self._can_tune, self._rng("way", plan))
        return replace(plan, way=way, parent=parent.number if parent else None)

    def make(self, plan: Plan, archive: Archive) -> Candidate:
        candidate = Candidate(plan.number, plan.parent, "", way=plan.way)
        if plan.way == OWN:
            candidate = replace(candidate, source=self._assessor.whole_source(self._assessor.own), origin="the task")
        elif plan.way == GIVEN:
            candidate = replace(candidate, source=self._given[plan.number - 1], origin="search.programs")
        elif plan.way == TUNE:
            candidate = self._tuned(candidate, archive[plan.parent], archive, self._rng("tuning", plan))
        else:
            return self._proposed(candidate, archive, self._rng("prompt", plan))
        return self._assessed(candidate, archive)[0]

    def _rng(self, purpose: str, plan: Plan) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self._assessor.config.seed, purpose, plan.number))

    def _can_tune(self, candidate: Candidate) -> bool:
        is_allowed = self._search.tune and candidate.number > 0
        return is_allowed and bool(self._assessor.program_of(candidate).constants())

    def _outline_of(self, candidate: Candidate) -> Outline:
        return self._assessor.program_of(candidate).outline()

    def _twin(self, source: str, archive: Archive) -> int:
        """The number of an earlier candidate that the program resembles, or 0."""
        outline = Program(source, self._search.mode).outline()
        return next((c.number for c in archive.history if c.result and outline.resembles(self._outline(c))), 0)

    def _tuned(self, candidate: Candidate, parent: Candidate, archive: Archive, rng: np.random.Generator) -> Candidate:
        sources = (tuned(self._assessor.program_of(parent), rng) for _ in range(TUNING_DRAWS))
        source = next((source for source in sources if not self._twin(source, archive)), parent.source)
        return replace(candidate, source=source, origin=parent.origin)

    def _proposed(self, candidate: Candidate, archive: Archive, rng: np.random.Generator) -> Candidate:
        parent, prompts = None if candidate.way == FRESH else archive[candidate.parent], self._prompts
        shown = Archive() if self._is_blind else archive
        prompt, earlier = prompts.first(shown, parent, rng), parent.source if parent else ""
        candidate = replace(candidate, origin=self._proposer.origin)
        for attempt in range(1, ATTEMPTS + 1):
            name = f"{candidate.number:04d}-{attempt}"
            reply = self._ask(Request(name, prompt, parent, shown, lambda source: not self._twin(source, archive)))
            if reply.refusal:
                return replace(candidate, source="", error=f"{REFUSED} ({reply.refusal}).")
            text = reply.text[:MAX_REPLY_BYTES]
            lesson = candidate.lesson or lesson_in(text)
            candidate = replace(candidate, source="", lesson=lesson, tokens=candidate.tokens + reply.tokens)
            try:
                candidate = replace(candidate, source=program_in(text, earlier, self._search.mode))
                if twin := self._twin(candidate.source, archive):
                    raise Rejected(f"It is nearly the same as candidate {twin}, which was tried. Change more.")
                candidate, is_valid = self._assessed(candidate, archive)
            except Rejected as rejection:
                candidate, is_valid = replace(candidate, error=str(rejection)), False
            if is_valid:
                break
            candidate = replace(candidate, error=f"{candidate.error}{CUT_OFF if reply.cut_off else ''}")
            prompt, earlier = prompts.retry(prompt, candidate), candidate.source or earlier
        return replace(candidate, source=candidate.source[:MAX_PROGRAM_CHARS])

    def _ask(self, request: Request) -> Reply:
        if saved := self._folder.saved_reply(request):
            return saved
        self._folder.save_prompt(request)
        reply = self._proposer.propose(request)
        if not reply.refusal:
            self._folder.save_reply(request, reply)
        return reply

    def _assessed(self, candidate: Candidate, archive: Archive) -> tuple[Candidate, bool]:
        """The candidate with its figures or its error, and whether it came as far as training."""
        to_reach = bars(archive.history) if self._search.halving else []
        source = candidate.source if candidate.number else None
        # What the user came with always has a full run.
        found = self._workers.assess(source, to_reach, candidate.way not in (OWN, GIVEN))
        seconds = candidate.seconds + found.seconds
        return replace(candidate, result=found.result, error=found.error, seconds=seconds), found.valid
