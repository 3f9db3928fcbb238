"""What the trainer's own model adds to a server: a check that they agree, and paused rollouts' hidden states."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from etude.errors import EtudeError
from etude.types import Engine, Rollout, Sample, Sampling

# Far from 1, so that log-probabilities that ignore the temperature stand out.
PROBE_TEMPERATURE = 2.0
PROBE_TOKENS = 8


class TokenScorer(Protocol):
    def logprobs(self, samples: Sequence[Sample], temperature: float) -> list[float]: ...

    def last_states(self, sequences: Sequence[list[int]]) -> list[NDArray[np.float32]]: ...


def check_agreement(
    engine: Engine, scorer: TokenScorer, prompt: list[int], temperature: float, tolerance: float, start_it: str
) -> None:
    """Check the server's model and flags by its log-probabilities, since it may go by any name and hide its flags."""
    probe = 1.0 if temperature == 1 else PROBE_TEMPERATURE
    rollouts = [Rollout(prompt, seed) for seed in range(4)]
    engine.generate(rollouts, Sampling(PROBE_TOKENS, probe))
    if refusal := next((rollout.refusal for rollout in rollouts if rollout.refusal), None):
        raise EtudeError(f"In the check at start-up, {refusal}")
    samples = [Sample(prompt + r.tokens, [False] * len(prompt) + [True] * len(r.tokens), 0.0) for r in rollouts]
    theirs = np.concatenate([rollout.logprobs for rollout in rollouts])
    gaps = {
        tried: float(np.abs(theirs - scorer.logprobs(samples, tried)).mean()) for tried in dict.fromkeys((probe, 1.0))
    }
    if not min(gaps.values()) <= tolerance:
        raise EtudeError(
            f"vLLM serves another model: its log-probabilities differ from the trainer's by {gaps[probe]:.2f} a "
            f"token. A run that trains every weight leaves its own on a server. {start_it}"
        )
    if gaps[1.0] < gaps[probe]:
        raise EtudeError(f"vLLM's log-probabilities ignore rollout.temperature. {start_it}")


class WithHiddenStates:
    """An engine that gives another's paused rollouts their hidden states, from the trainer's own model."""

    def __init__(self, engine: Engine, last_states: Callable[[list[list[int]]], list[NDArray[np.float32]]]) -> None:
        self._engine = engine
        self._last_states = last_states

    def sync(self, version: int) -> None:
        self._engine.sync(version)

    def generate(self, rollouts: Sequence[Rollout], sampling: Sampling, pause_at: int | None = None) -> None:
        self._engine.generate(rollouts, sampling, pause_at)
        if paused := [rollout for rollout in rollouts if rollout.finish is None]:
            # As in the local engine: the state that chose the last token, or the prompt's.
            states = self._last_states([rollout.prompt + rollout.tokens[:-1] for rollout in paused])
            for rollout, state in zip(paused, states, strict=True):
                rollout.hidden = state
