"""The ways in which the mutator adds to a program, or takes from it."""

import random
from collections.abc import Callable, Sequence

import numpy as np

from etude.discovery.assessment import Assessor
from etude.discovery.programs import OWN_REWARD
from etude.discovery.proposers.clues import Clue, Clues
from etude.discovery.proposers.genes import Genes
from etude.discovery.proposers.grammar import Grammar, PointPair

# The size of a term that is paid at every step. Only the terms' proportions matter.
USUAL_PAY = 0.1


class Growth:
    def __init__(self, assessor: Assessor, grammar: Grammar, clues: Clues, rng: random.Random) -> None:
        self._assessor, self._grammar, self._clues, self._rng = assessor, grammar, clues, rng
        self._may_use_own = assessor.config.search.own_reward
        # Where success ends an episode, a reward for each step would pay for putting it off. Where failure does, a
        # cost would pay for failing.
        self._pays_for_time = clues.can_fall or assessor.arena.task.judge_at_end
        # Each way to grow, by how often it is taken, if the state offers it anything to work on.
        self._ways: dict[Callable[[Genes], None], int] = {
            self._relate: 4 * bool(grammar.pairs),
            self._milestone: 2 * bool(grammar.conditions),
            self._meeting: bool(grammar.pairs),
            self._look_around: bool(grammar.surroundings),
            self._drive: (1 if grammar.pairs else 4) * bool(grammar.quantities),
            self.pay_as_given: self._may_use_own,
            self._show: 1,
            self._cost: 1,
        }

    def fresh(self) -> Genes:
        genes, grammar, rng = Genes(), self._grammar, self._rng
        genes.features = {raw for raw in grammar.raw if rng.random() < (0.3 if grammar.surroundings else 0.9)}
        genes.features |= {condition for condition in sorted(grammar.conditions.values()) if rng.random() < 0.8}
        if self._clues.can_fall and rng.random() < 0.8:
            genes.pay("time", USUAL_PAY, "1")
        if self._may_use_own and rng.random() < 0.5:
            self.pay_as_given(genes)
        guided = rng.choice([0, 1, 1, 2, 2]) if self._clues.goals or self._clues.hazards else 0
        for _ in range(guided):
            self.follow_clue(genes)
        for _ in range(rng.randint(0, 2) + (0 if guided else 3 if grammar.pairs else 1)):
            self.grow(genes)
        return genes

    def grow(self, genes: Genes) -> None:
        self._rng.choices(list(self._ways), list(self._ways.values()))[0](genes)

    def drop(self, genes: Genes) -> None:
        if len(genes.terms) > 1 and self._rng.random() < 0.7:
            del genes.terms[self._rng.choice(sorted(genes.terms))]
        elif len(genes.features) > 1:
            genes.features.remove(self._rng.choice(sorted(genes.features)))

    def reweigh(self, genes: Genes) -> None:
        if genes.terms:
            name = self._rng.choice(sorted(genes.terms))
            genes.terms[name] = genes.terms[name][0] * self._rng.choice([1 / 3, 3]), genes.terms[name][1]

    def pay_as_given(self, genes: Genes) -> None:
        rewards = self._assessor.probe.own_rewards
        assert rewards is not None
        genes.pay("own", USUAL_PAY / (float(np.sqrt(np.mean(rewards**2))) or 1), OWN_REWARD)

    def follow_clue(self, genes: Genes) -> None:
        """Pay for what the ends of episodes suggest. Without a clue, grow at random."""
        clues = self._clues
        kinds = [(self._pursue, clues.goals, 3), (self._pursue, clues.approaches, 1), (self._avoid, clues.hazards, 2)]
        if not any(found for _, found, _ in kinds):
            return self.grow(genes)
        follow, found, _ = self._rng.choices(kinds, [odds * bool(found) for _, found, odds in kinds])[0]
        return follow(genes, self._likely(found))

    def _likely(self, clues: Sequence[Clue]) -> Clue:
        return self._rng.choices(clues, [0.4**place for place in range(len(clues))])[0]

    def _pursue(self, genes: Genes, clue: Clue) -> None:
        quantity, grammar, rng = clue.quantity, self._grammar, self._rng
        if quantity.name in grammar.conditions:
            return self._milestone(genes, quantity.name, 1 if clue.centre else -1)
        if pair := next((pair for pair in grammar.pairs if pair.name == quantity.name and pair.on_grid), None):
            return self._bring_together(genes, pair)
        offset = f"({quantity.expression} - {clue.centre:.3g})" if clue.centre else quantity.expression
        gap, width = f"jnp.abs({offset})", clue.width * rng.choice([1, 2, 4])
        shown = quantity.parts if quantity.parts and not clue.centre else [offset]
        genes.features |= {f"jnp.tanh({part} / {scale:.2g})" for part in shown for scale in (width, clue.span)}
        hurry = "" if self._pays_for_time else " - 1"
        if rng.random() < 0.6:
            genes.pay(f"{quantity.name}, roughly", USUAL_PAY, f"(jnp.exp(-{gap} / {clue.span:.2g}){hurry})")
        else:
            genes.pay(f"{quantity.name}, nearing", 1 / clue.span, f"gain(lambda s: -{gap})")
        if rng.random() < 0.6:
            genes.pay(f"{quantity.name}, closely", USUAL_PAY, f"(jnp.exp(-{gap} / {width:.2g}){hurry})")
        return None

    def _avoid(self, genes: Genes, clue: Clue) -> None:
        stray = f"({clue.quantity.expression} - {clue.centre:.3g})"
        genes.features.add(clue.quantity.expression)
        genes.pay(f"{clue.quantity.name}, steady", USUAL_PAY, f"jnp.exp(-jnp.abs({stray}) / {clue.width / 2:.2g})")

    def _bring_together(self, genes: Genes, pair: PointPair) -> None:
        """Pay for two points' meeting and, if neither is the agent, for its going to one of them."""
        self._relate(genes, pair)
        self._meeting(genes, pair)
        if fetches := self._grammar.from_agent(pair):
            self._relate(genes, self._rng.choice(fetches))

    def _relate(self, genes: Genes, pair: PointPair | None = None) -> None:
        rng, grammar = self._rng, self._grammar
        is_free, pair = pair is None, pair or rng.choice(grammar.pairs)
        genes.features |= set(grammar.offset(pair))
        potential = f"gain(lambda s: -{pair.distance})"
        if not pair.on_grid and rng.random() < 0.7:
            genes.pay(f"distance of {pair.name}", -USUAL_PAY / pair.span, pair.distance)
            width = pair.span / rng.choice([4, 16])
            genes.pay(f"closeness of {pair.name}", USUAL_PAY, f"jnp.exp(-{pair.distance} / {width:.2g})")
        elif is_free and grammar.conditions and rng.random() < 0.3:
            name, condition = rng.choice(sorted(grammar.conditions.items()))
            genes.features.add(condition)
            genes.pay(f"nearing {pair.name} while {name}", 0.5 / pair.span, f"{condition} * {potential}")
        else:
            genes.pay(f"nearing {pair.name}", 0.5 / pair.span, potential)

    def _milestone(self, genes: Genes, name: str = "", sign: int = 0) -> None:
        name = name or self._rng.choice(sorted(self._grammar.conditions))
        genes.features.add(condition := self._grammar.conditions[name])
        genes.pay(name, (sign or self._rng.choice([1, 1, 1, -1])) * 0.5, f"gain(lambda s: {condition})")

    def _meeting(self, genes: Genes, pair: PointPair | None = None) -> None:
        pair = pair or self._rng.choice(self._grammar.pairs)
        near = f"({pair.distance} <= {1 if pair.on_grid else f'{pair.span / 10:.2g}'})"
        condition = " & ".join([near, *(point.present for point in (pair.a, pair.b) if point.present)])
        genes.features |= set(self._grammar.offset(pair))
        genes.pay(f"meeting of {pair.name}", 2.0, f"gain(lambda s: {condition})")

    def _look_around(self, genes: Genes) -> None:
        genes.features.add(self._rng.choice(self._grammar.surroundings))

    def _drive(self, genes: Genes) -> None:
        """Raise or lower a quantity, or its distance from its usual value."""
        rng, quantity = self._rng, self._rng.choice(self._grammar.quantities)
        samples = quantity.read(self._assessor.probe.after)
        spread, sign = float(samples.std()) or 1.0, rng.choice([1, -1])
        name, value = quantity.name, quantity.expression
        if rng.random() < 0.5:
            name, value = f"swing of {name}", f"jnp.abs({value} - {np.median(samples):.2g})"
        if rng.random() < 0.5:
            genes.pay(name, 0.02 * sign / spread, value)
        else:
            genes.pay(f"change in {name}", 0.2 * sign / spread, f"gain(lambda s: {value})")

    def _show(self, genes: Genes) -> None:
        genes.features.add(self._rng.choice([*self._grammar.raw, *sorted(self._grammar.conditions.values())]))

    def _cost(self, genes: Genes) -> None:
        if not self._assessor.arena.actions.discrete and self._rng.random() < 0.5:
            genes.pay("effort", -0.005, "jnp.mean(action**2)")
        else:
            genes.pay("time", USUAL_PAY if self._clues.can_fall else -0.01, "1")
