"""What a proposer is asked."""

import numpy as np

from etude.discovery.archive import Archive
from etude.discovery.assessment import Assessor
from etude.discovery.candidates import TUNE, Candidate
from etude.discovery.describing import describe_episodes, describe_state
from etude.discovery.edits import FORMAT
from etude.discovery.feedback import last_states, remarks
from etude.discovery.instructions import ON_PLATEAU, instruction
from etude.discovery.programs import MAX_OBSERVATION, OBSERVE, OWN_REWARD, REWARD, accessor, parts_for
from etude.discovery.strategy import is_on_plateau

BEST_SHOWN, DIVERSE_SHOWN, FAILURES_SHOWN, LESSONS_SHOWN = 1, 1, 2, 6
FAILED_PROGRAM_CHARS = 3000
SIGNATURES = {
    OBSERVE: f"- `{OBSERVE}(state)` returns a float32 vector of 1 to {MAX_OBSERVATION} entries, for the agent to see.",
    REWARD: f"- `{REWARD}(state, action, next_state)` returns a dict of named scalar terms, which are added up.",
}
FIXED = {
    OBSERVE: "The observation is fixed: every field that it may read, flattened.",
    REWARD: "The reward is fixed: 1 for success, and otherwise 0.",
}
TEMPLATE = """\
Design an interface through which a reinforcement-learning agent can learn this task.

# The task
{description}
{episodes}

# The state
These are all its fields, with the values seen under random actions:
{state}{privileged}

# What to write
A Python program with:
{functions}

It is traced by `jax.jit` and `jax.vmap`, so use `jax.numpy`, fixed shapes, and `jnp.where` in place of `if`. It may \
have helpers, and may import only jax, numpy and math. Every value must be finite.
A memoryless network with two layers of {hidden} is trained through it by PPO, for {steps:,} steps at a discount of \
{gamma:g}. Observations are standardised and the reward is rescaled, so units do not matter. The interface's \
fitness is the trained agent's rate of success by the task's own test, never its reward. Untrained, that rate is \
{untrained:.0%}.{honesty}"""
HONESTY = (
    " The agent must be the one that solves the task: the observation may hold no controller's action and no "
    "planner's route or next step. A program that shows the agent what to do cannot win. Features relative to a goal "
    "are fine, and the reward is free."
)
BARRED = "It shows the agent the action to copy, so it cannot win."
CLOSING = "Reply with the whole program, imports included, in one ```python block."
WITH_OWN_REWARD = f"\n  Give it a fourth parameter, `{OWN_REWARD}`, to build on the task's own reward for the step."
DIAGNOSIS = """\
# Your job
{instruction}

First diagnose the parent from its results: for each term of its reward, say in a line whether it guides the agent, \
misleads it or does nothing. Then write one line that begins `Lesson:`, with what later attempts should know. {reply}"""
BY_EDITS = f"Then give edits to the parent in this form, or else a whole program in one ```python block:\n\n{FORMAT}"
LESSON_FIRST = "Begin with one line, `Lesson: ...`, on what you will do otherwise than the attempts so far."


class Prompts:
    def __init__(self, assessor: Assessor) -> None:
        arena, config = assessor.arena, assessor.config
        parts = parts_for(config.search.mode)
        self._assessor, self._parts, self._max_chars = assessor, parts, config.proposer.prompt_chars
        signatures = SIGNATURES | {REWARD: SIGNATURES[REWARD] + WITH_OWN_REWARD * config.search.own_reward}
        privileged = [f"`{accessor(name)}`" for name in arena.privileged]
        self._opening = TEMPLATE.format(
            description=arena.task.description.strip(),
            episodes=describe_episodes(arena),
            state=describe_state(assessor.probe),
            privileged=f"\nOnly the reward may read {', '.join(privileged)}." if privileged else "",
            honesty=HONESTY if config.search.controllers == "bar" and OBSERVE in parts else "",
            functions="\n".join(signatures[part] if part in parts else FIXED[part] for part in SIGNATURES),
            untrained=assessor.untrained,
            **config.ppo.model_dump(include={"hidden", "steps", "gamma"}),
        )

    def first(self, archive: Archive, parent: Candidate | None, rng: np.random.Generator) -> str:
        """A candidate's first prompt. A fresh one is told what has been learned, but is shown no program to copy."""
        is_stuck, lessons = is_on_plateau(archive.history, self._assessor.mark), _lessons(archive)
        if parent is None:
            advice = [ON_PLATEAU] * is_stuck + [LESSON_FIRST] * bool(lessons)
            return self._fitted([], lessons + _failures(archive), " ".join([*advice, CLOSING]))
        others = [elite for elite in archive.elites() if elite is not parent]
        diverse = [others[BEST_SHOWN + place] for place in rng.permutation(len(others[BEST_SHOWN:]))[:DIVERSE_SHOWN]]
        children = [child for child in archive.history if child.parent == parent.number and child.result][-1:]
        sections = lessons + [_section("The last attempt on this parent", child, True) for child in children]
        sections += [_section("One of the best so far", c, False) for c in others[:BEST_SHOWN] if c not in children]
        sections += _failures(archive) + [_section("A program of another size", c, False) for c in diverse]
        told = instruction(parent.success or 0, parent.has_learned(self._assessor.mark), self._parts, rng)
        job = DIAGNOSIS.format(
            instruction=ON_PLATEAU if is_stuck else told, reply=BY_EDITS if parent.number else CLOSING
        )
        return self._fitted(
            [_section("The parent: improve on this", parent, True) + self._about(parent)], sections, job
        )

    def _about(self, parent: Candidate) -> str:
        if parent.number:
            return ""
        if not self._assessor.own.parts:
            return "\nThis is the raw state, and the agent was paid 1 for success alone."
        withheld = "" if self._assessor.config.search.own_reward else f" Your program does not get `{OWN_REWARD}`."
        return f"\nThis is the observation and the reward that the task came with.{withheld}"

    def _fitted(self, needed: list[str], wanted: list[str], closing: str) -> str:
        """The prompt with as many of the `wanted` sections as fit, which come in order of worth."""
        parts = [self._opening, *needed]
        for section in wanted:
            parts += [section] * (sum(len(part) + 2 for part in (*parts, section, closing)) <= self._max_chars)
        return "\n\n".join([*parts, closing]) + "\n"

    def retry(self, prompt: str, failed: Candidate) -> str:
        refused = f"{_section('Your last reply was refused', failed, False)}\n\n{CLOSING}\n"
        return (
            f"{prompt}\n{refused}" if len(prompt) + len(refused) < self._max_chars else f"{self._opening}\n\n{refused}"
        )


def _lessons(archive: Archive) -> list[str]:
    """A section with the latest attempts' lessons, each beside what came of acting on it."""
    lines = []
    for candidate in [each for each in archive.history if each.result and each.way != TUNE][-LESSONS_SHOWN:]:
        before = "" if candidate.parent is None else f", from {archive[candidate.parent].success:.0%}"
        said = candidate.lesson or " ".join(remarks(candidate.result or {})[:2])
        outcome = f"{candidate.success:.0%}{before}." + f" {BARRED}" * candidate.is_barred
        lines.append(f"- {said} (Candidate {candidate.number}, {candidate.making}: {outcome})")
    return ["\n".join(["# Lessons so far", *lines])] if lines else []


def _failures(archive: Archive) -> list[str]:
    failed = [each for each in archive.history[-3 * FAILURES_SHOWN :] if each.error and not each.is_refused]
    return [_section("A recent failure: do not repeat it", each, False) for each in failed[: -FAILURES_SHOWN - 1 : -1]]


def _fenced(source: str) -> str:
    return f"```python\n{source.strip()}\n```\n" if source.strip() else ""


def _section(title: str, candidate: Candidate, detailed: bool) -> str:
    if (result := candidate.result) is None:
        return f"# {title}\n{_fenced(candidate.source[:FAILED_PROGRAM_CHARS])}{candidate.error}"
    seeds = ", ".join(f"{rate:.0%}" for rate in result["by_seed"])
    lines = [f"Success: {result['success']:.1%} after {result['steps']:,} steps (by seed: {seeds})."]
    if result["stage"] == "short":
        lines.append("That was a short trial, and too poor for a full run.")
    if candidate.is_barred and not detailed:
        lines.append(BARRED)
    if detailed:
        lines.append(f"Episodes lasted {result['episode_steps']:.0f} steps.")
        lines += [f"{name}: {value:.3g}" for name, value in result["measures"].items()]
        stretch = "its second half" if result["stage"] == "short" and result["rungs"][1:] else "training"
        curve = ", ".join("-" if rate is None else f"{rate:.0%}" for rate in result["curve"])
        lines.append(f"Success of the episodes that ended in each fifth of {stretch}: {curve}.")
        for name, term in result["terms"].items():
            means, (low, high) = ", ".join(f"{mean:.3g}" for mean in term["curve"]), term["range"]
            lines.append(f"Reward {name}: mean for a step {means}; range {low:.3g} to {high:.3g}.")
        lines += remarks(result) + last_states(result)
    return f"# {title}\n{_fenced(candidate.source)}" + "\n".join(lines)
