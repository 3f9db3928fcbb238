"""What a proposer is asked."""

import numpy as np

from etude.discovery.archive import Archive
from etude.discovery.assessment import Assessor
from etude.discovery.candidates import Candidate
from etude.discovery.describing import describe_episodes, describe_state
from etude.discovery.feedback import last_states, remarks
from etude.discovery.programs import MAX_OBSERVATION, OBSERVE, REWARD, accessor, parts_for

BEST_SHOWN, DIVERSE_SHOWN, FAILURES_SHOWN = 2, 2, 3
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
CLOSING = "Reply with the whole program, imports included, in one ```python block."


class Prompts:
    def __init__(self, assessor: Assessor) -> None:
        arena, config = assessor.arena, assessor.config
        parts = parts_for(config.search.mode)
        self._max_chars = config.proposer.prompt_chars
        privileged = [f"`{accessor(name)}`" for name in arena.privileged]
        self._opening = TEMPLATE.format(
            description=arena.task.description.strip(),
            episodes=describe_episodes(arena),
            state=describe_state(assessor.probe),
            privileged=f"\nOnly the reward may read {', '.join(privileged)}." if privileged else "",
            honesty=HONESTY if config.search.controllers == "bar" and OBSERVE in parts else "",
            functions="\n".join(SIGNATURES[part] if part in parts else FIXED[part] for part in SIGNATURES),
            untrained=assessor.untrained,
            **config.ppo.model_dump(include={"hidden", "steps", "gamma"}),
        )

    def fresh(self) -> str:
        return f"{self._opening}\n\n{CLOSING}\n"

    def with_feedback(self, archive: Archive, parent: Candidate | None, rng: np.random.Generator) -> str:
        """A prompt that shows earlier candidates and their results. Sections are added by worth, while they fit."""
        scored = sorted(
            (candidate for candidate in archive.history if candidate.result), key=lambda candidate: -candidate.fitness
        )
        best = [candidate for candidate in scored if candidate is not parent][:BEST_SHOWN]
        latest = [candidate for candidate in archive.history[-1:] if candidate.result and candidate is not parent]
        best = [candidate for candidate in best if candidate not in latest]
        others = [candidate for candidate in archive.elites() if candidate not in (parent, *best, *latest)]
        diverse = [others[place] for place in rng.permutation(len(others))[:DIVERSE_SHOWN]]
        recent = archive.history[-2 * FAILURES_SHOWN :]
        failures = [candidate for candidate in recent if candidate.error and not candidate.is_refused][-FAILURES_SHOWN:]
        sections = [_section("The parent: improve on this", parent, detailed=True)] if parent else []
        sections += [_section("The latest program", candidate, True) for candidate in latest]
        sections += [_section("One of the best so far", candidate, False) for candidate in best]
        sections += [
            _section("A recent failure: do not repeat it", candidate, False) for candidate in reversed(failures)
        ]
        sections += [_section("A program of another size", candidate, False) for candidate in diverse]
        text = self._opening
        for section in sections:
            text += f"\n\n{section}" if len(text) + len(section) + len(CLOSING) + 5 <= self._max_chars else ""
        return f"{text}\n\n{CLOSING}\n"

    def retry(self, prompt: str, source: str, error: str) -> str:
        refused = f"# Your last reply was refused\n{_fenced(source[:FAILED_PROGRAM_CHARS])}{error}\n\n{CLOSING}\n"
        earlier = prompt if len(prompt) + len(refused) <= self._max_chars else self.fresh()
        return earlier.removesuffix(f"{CLOSING}\n") + refused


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
        lines.append("It shows the agent the action to copy, so it cannot win.")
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
