"""The mutator's programs: a set of features and a table of weighted terms, written as source and read back."""

import re
import textwrap
from dataclasses import dataclass, field

from etude.discovery.programs import OBSERVE, OWN_REWARD, REWARD, Program
from etude.discovery.proposers.grammar import HELPERS

HEADER = "# Composed at random from the state's fields. No language model was used."
OBSERVATION = f"""def {OBSERVE}(s):
    features = [
{{}}    ]
    return jnp.concatenate([jnp.ravel(own).astype(jnp.float32) for own in features])[:512]"""
REWARDS = f"""def {REWARD}(state, action, s{{}}):
    def gain(potential):
        return jnp.float32(potential(s)) - potential(state)

    return {{{{
{{}}    }}}}"""
# Another author's program is kept whole in a function, so that its names cannot clash with the mutator's.
BASE_BEGINS, BASE_ENDS = "def inherited():\n", "    return locals()\n\n\nbase = inherited()"
FEATURE_LINE, TERM_LINE = (
    re.compile(r"^ {8}(?!return )([^'\"].*),$", re.M),
    re.compile(r"^ {8}(['\"].*?['\"]): (\S+) \* (.*),$", re.M),
)


@dataclass
class Genes:
    features: set[str] = field(default_factory=set)
    terms: dict[str, tuple[float, str]] = field(default_factory=dict)
    """A weight and an expression, by quoted name."""
    base: str = ""
    """The indented source of a program that these build on."""

    @classmethod
    def of(cls, source: str) -> "Genes":
        """The genes of one of the mutator's own programs."""
        before, _, own = source.rpartition(BASE_ENDS)
        terms = {name: (float(weight), expression) for name, weight, expression in TERM_LINE.findall(own)}
        return cls(set(FEATURE_LINE.findall(own)), terms, before.partition(BASE_BEGINS)[2])

    @classmethod
    def around(cls, program: Program, weight: float) -> "Genes":
        """Genes that do as any other program does, with its reward times `weight`."""
        source = re.sub(r"(?m)^from __future__ .*\n", "", program.source.rstrip() + "\n")
        genes = cls({f"base['{OBSERVE}'](s)"}, base=textwrap.indent(source, "    "))
        own = f", {OWN_REWARD}={OWN_REWARD}" * program.takes_own_reward
        genes.pay("inherited", weight, f"summed(base['{REWARD}'](state, action, s{own}))")
        return genes

    def pay(self, name: str, weight: float, expression: str) -> None:
        self.terms[repr(name)] = weight, expression

    def source(self, parts: tuple[str, ...]) -> str:
        features = "".join(f"        {feature},\n" for feature in sorted(self.features))
        terms = "".join(
            f"        {name}: {weight:#.2g} * {expression},\n"
            for name, (weight, expression) in sorted(self.terms.items())
        )
        own = f", {OWN_REWARD}" * any(OWN_REWARD in expression for _, expression in self.terms.values())
        functions = {OBSERVE: OBSERVATION.format(features), REWARD: REWARDS.format(own, terms)}
        body = [functions[part] for part in parts]
        helpers = [code for name, code in HELPERS.items() if any(f"{name}(" in function for function in body)]
        base = [f"{BASE_BEGINS}{self.base}{BASE_ENDS}"] * any("base[" in function for function in body)
        return "\n\n\n".join([f"{HEADER}\nimport jax.numpy as jnp", *base, *helpers, *body]) + "\n"
