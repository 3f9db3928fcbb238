"""The offline proposer: it adds, drops and reweighs a grammar's features and reward terms at random."""

import random
import re
import threading
from dataclasses import dataclass, field
from itertools import filterfalse

import numpy as np

from etude.discovery.assessment import Assessor
from etude.discovery.programs import OBSERVE, REWARD, Program, accessor, parts_for
from etude.discovery.proposers.grammar import HELPERS, Grammar
from etude.discovery.proposers.types import Reply, Request
from etude.utils.seeds import derive_seed

HEADER = "# Composed at random from the state's fields. No language model was used."
OBSERVATION = f"""def {OBSERVE}(s):
    features = [
{{}}    ]
    return jnp.concatenate([jnp.ravel(own).astype(jnp.float32) for own in features])[:512]"""
REWARDS = f"""def {REWARD}(state, action, s):
    def gain(potential):
        return 1.0 * potential(s) - potential(state)

    return {{{{
{{}}    }}}}"""
FEATURE_LINE, TERM_LINE = (
    re.compile(r"^ {8}([^'\"].*),$", re.M),
    re.compile(r"^ {8}(['\"].*?['\"]): (\S+) \* (.*),$", re.M),
)
# The chance of starting afresh, for a parent that never succeeds and one that always does. A poor one is a dead end.
MOST_AFRESH, LEAST_AFRESH = 0.75, 0.1
DRAWS = 50


@dataclass
class Genes:
    features: set[str] = field(default_factory=set)
    terms: dict[str, tuple[float, str]] = field(default_factory=dict)
    """A weight and an expression, by quoted name."""

    @classmethod
    def of(cls, source: str) -> "Genes":
        terms = {name: (float(weight), expression) for name, weight, expression in TERM_LINE.findall(source)}
        return cls(set(FEATURE_LINE.findall(source)), terms)

    def pay(self, name: str, weight: float, expression: str) -> None:
        self.terms[repr(name)] = weight, expression

    def source(self, parts: tuple[str, ...]) -> str:
        features = "".join(f"        {feature},\n" for feature in sorted(self.features))
        terms = "".join(
            f"        {name}: {weight:#.2g} * {expression},\n"
            for name, (weight, expression) in sorted(self.terms.items())
        )
        functions = {OBSERVE: OBSERVATION.format(features), REWARD: REWARDS.format(terms)}
        body = [functions[part] for part in parts]
        helpers = [code for name, code in HELPERS.items() if any(f"{name}(" in function for function in body)]
        return "\n\n\n".join([f"{HEADER}\nimport jax.numpy as jnp", *helpers, *body]) + "\n"


class Mutator:
    origin = "the offline mutator; no language model was used"

    def __init__(self, assessor: Assessor) -> None:
        self._assessor = assessor
        self._grammar = grammar = Grammar(assessor.probe)
        withheld = [accessor(name, "s") for name in assessor.arena.privileged]
        self._privileged = re.compile("|".join(rf"\b{re.escape(field)}(?!\w)" for field in withheld) or "(?!)")
        self._plain = [accessor(name, "s") for name in assessor.arena.observable]
        self._mode = assessor.config.search.mode
        self._lock = threading.Lock()
        self._rng = random.Random()
        # Each way to grow, by how often it is taken, if the state offers it anything to work on.
        ways = [
            (self._relate, 4, grammar.pairs),
            (self._milestone, 2, grammar.conditions),
            (self._meeting, 1, grammar.pairs),
            (self._look_around, 1, grammar.surroundings),
            (self._drive, 1 if grammar.pairs else 4, grammar.quantities),
            (self._show, 1, True),
            (self._cost, 1, True),
        ]
        self._ways, self._odds = zip(*((way, odds) for way, odds, material in ways if material), strict=True)

    def propose(self, request: Request) -> Reply:
        with self._lock:
            return self._compose(request)

    def _compose(self, request: Request) -> Reply:
        rng, parent = self._rng, request.parent
        rng.seed(derive_seed(self._assessor.config.seed, "mutator", request.name))
        inherits = parent is not None and parent.source.startswith(HEADER)
        for _ in range(DRAWS):
            if parent and inherits and rng.random() > max(LEAST_AFRESH, MOST_AFRESH * (1 - (parent.success or 0))):
                genes = Genes.of(parent.source)
                for _ in range(rng.randint(1, 3)):
                    rng.choices([self._grow, self._drop, self._reweigh], [5, 2, 2])[0](genes)
            else:
                genes = self._fresh()
            genes.features = set(filterfalse(self._privileged.search, genes.features))
            raw = list(filterfalse(self._privileged.search, self._grammar.raw))
            genes.features = genes.features or {rng.choice(raw or self._plain)}
            genes.terms = genes.terms or {"'time'": (-0.01, "1.0")}
            source = genes.source(parts_for(self._mode))
            if request.is_new(Program(source, self._mode)):
                break
        return Reply(f"```python\n{source}```\n")

    def _fresh(self) -> Genes:
        genes, grammar = Genes(), self._grammar
        genes.features = {
            feature for feature in grammar.raw if self._rng.random() < (0.3 if grammar.surroundings else 0.8)
        }
        genes.features |= {condition for condition in sorted(grammar.conditions.values()) if self._rng.random() < 0.8}
        for _ in range(self._rng.randint(3, 7)):
            self._grow(genes)
        return genes

    def _grow(self, genes: Genes) -> None:
        self._rng.choices(self._ways, self._odds)[0](genes)

    def _drop(self, genes: Genes) -> None:
        if genes.terms and self._rng.random() < 0.7:
            del genes.terms[self._rng.choice(sorted(genes.terms))]
        elif genes.features:
            genes.features.remove(self._rng.choice(sorted(genes.features)))

    def _reweigh(self, genes: Genes) -> None:
        if genes.terms:
            name = self._rng.choice(sorted(genes.terms))
            genes.terms[name] = genes.terms[name][0] * self._rng.choice([1 / 3, 3]), genes.terms[name][1]

    def _relate(self, genes: Genes) -> None:
        rng, grammar = self._rng, self._grammar
        pair = rng.choice(grammar.pairs)
        genes.features |= set(grammar.offset(pair))
        potential = f"gain(lambda s: -{pair.distance})"
        if not pair.on_grid and rng.random() < 0.7:
            genes.pay(f"distance of {pair.name}", -0.1 / pair.span, pair.distance)
            genes.pay(
                f"closeness of {pair.name}", 0.1, f"jnp.exp(-{pair.distance} / {pair.span / rng.choice([4, 16]):.2g})"
            )
        elif grammar.conditions and rng.random() < 0.3:
            name, condition = rng.choice(sorted(grammar.conditions.items()))
            genes.features.add(condition)
            genes.pay(f"nearing {pair.name} while {name}", 0.5 / pair.span, f"{condition} * {potential}")
        else:
            genes.pay(f"nearing {pair.name}", 0.5 / pair.span, potential)

    def _milestone(self, genes: Genes) -> None:
        name, condition = self._rng.choice(sorted(self._grammar.conditions.items()))
        genes.features.add(condition)
        genes.pay(name, self._rng.choice([1, 1, 1, -1]) * 0.5, f"gain(lambda s: {condition})")

    def _meeting(self, genes: Genes) -> None:
        pair = self._rng.choice(self._grammar.pairs)
        near = f"({pair.distance} <= {1 if pair.on_grid else f'{pair.span / 10:.2g}'})"
        condition = " & ".join([near, *(point.present for point in (pair.a, pair.b) if point.present)])
        genes.features |= set(self._grammar.offset(pair))
        genes.pay(f"meeting of {pair.name}", 2.0, f"gain(lambda s: {condition})")

    def _look_around(self, genes: Genes) -> None:
        genes.features.add(self._rng.choice(self._grammar.surroundings))

    def _drive(self, genes: Genes) -> None:
        """Raise or lower a quantity, or its distance from its usual value."""
        rng, quantity = self._rng, self._rng.choice(self._grammar.quantities)
        spread, sign = float(quantity.samples.std()) or 1.0, rng.choice([1, -1])
        name, value = quantity.name, quantity.expression
        if rng.random() < 0.5:
            name, value = f"swing of {name}", f"jnp.abs({value} - {np.median(quantity.samples):.2g})"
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
            genes.pay("time", self._rng.choice([-0.01, -0.01, 0.1]), "1.0")
