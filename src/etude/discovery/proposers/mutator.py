"""The offline proposer: it composes programs from a grammar and from clues, and edits them at random."""

import random
import re
from itertools import filterfalse

from etude.discovery.assessment import Assessor
from etude.discovery.candidates import Candidate
from etude.discovery.own import own_features
from etude.discovery.programs import accessor, parts_for
from etude.discovery.proposers.clues import Clues
from etude.discovery.proposers.genes import Genes
from etude.discovery.proposers.grammar import Grammar
from etude.discovery.proposers.growth import USUAL_PAY, Growth
from etude.discovery.proposers.types import Reply, Request
from etude.utils.seeds import derive_seed

DRAWS = 50


class Mutator:
    origin = "the offline mutator; no language model was used"

    def __init__(self, assessor: Assessor) -> None:
        self._assessor, self._mode = assessor, assessor.config.search.mode
        self._grammar = Grammar(assessor.probe)
        withheld = [accessor(name, "s") for name in assessor.arena.privileged]
        self._privileged = re.compile("|".join(rf"\b{re.escape(field)}(?!\w)" for field in withheld) or "(?!)")
        self._plain = [accessor(name, "s") for name in assessor.arena.observable]

    def propose(self, request: Request) -> Reply:
        assessor, tried = self._assessor, [candidate for candidate in request.archive.everyone if candidate.result]
        rng = random.Random(derive_seed(assessor.config.seed, "mutator", request.name))
        endings = [assessor.untrained_play["random"].endings, *((c.result or {})["endings"] for c in tried)]
        growth = Growth(assessor, self._grammar, Clues(self._grammar.readable, assessor.probe.after, endings), rng)
        donors = [c for c in tried if c.has_learned(assessor.mark) and c is not request.parent and self._wrote(c)]
        for _ in range(DRAWS):
            genes = self._edited(request.parent, donors, growth, rng) if request.parent else growth.fresh()
            genes.features = set(filterfalse(self._privileged.search, genes.features))
            raw = list(filterfalse(self._privileged.search, self._grammar.raw))
            genes.features = genes.features or {rng.choice(raw or self._plain)}
            genes.terms = genes.terms or {"'time'": (-0.01, "1")}
            if request.is_new(source := genes.source(parts_for(self._mode))):
                break
        return Reply(f"`````python\n{source}`````\n")

    def close(self) -> None:
        """It never waits."""

    def _wrote(self, candidate: Candidate) -> bool:
        return candidate.origin == self.origin

    def _genes_of(self, parent: Candidate, growth: Growth) -> Genes:
        if self._wrote(parent):
            return Genes.of(parent.source)
        if parent.number:
            low, high = (parent.result or {})["terms"].get("(total)", {}).get("range", (0, 0))
            return Genes.around(self._assessor.program_of(parent), 4 * USUAL_PAY / ((high - low) or 1))
        genes = Genes(set(own_features(self._assessor.arena, "s") or self._grammar.raw))
        if self._assessor.config.search.own_reward:
            growth.pay_as_given(genes)
        else:
            growth.follow_clue(genes)
        return genes

    def _edited(self, parent: Candidate, donors: list[Candidate], growth: Growth, rng: random.Random) -> Genes:
        genes = self._genes_of(parent, growth)
        for name, term in (parent.result or {})["terms"].items():
            if term["range"] == [0, 0]:
                genes.terms.pop(repr(name), None)

        def borrow(genes: Genes) -> None:
            """Take the features and some terms of another program that has learned, more often of a better one."""
            other = Genes.of(rng.choices(donors, [(donor.success or 0) ** 2 for donor in donors])[0].source)
            if other.base in ("", genes.base):
                genes.features |= other.features
                genes.terms |= {name: term for name, term in sorted(other.terms.items()) if rng.random() < 0.5}

        changes = {growth.follow_clue: 5, growth.grow: 3, growth.drop: 3, growth.reweigh: 1, borrow: 3 * bool(donors)}
        for change in rng.choices(list(changes), list(changes.values()), k=rng.randint(1, 2)):
            change(genes)
        return genes
