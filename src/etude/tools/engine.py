"""An engine whose replies may call tools, and go on after the results."""

from collections.abc import Sequence

from etude.rewards.types import Context
from etude.seeds import derive_seed
from etude.tools.format import CallFormat, assistant_message, tool_message
from etude.types import Engine, Rollout, Sampling


class ToolEngine:
    """Sampled ids are never tokenised again. As in TRL, results count toward `max_tokens`."""

    def __init__(self, engine: Engine, form: CallFormat, positions: int | None, rounds: int, context: Context) -> None:
        self._engine = engine
        self._form = form
        self._positions = positions
        self._rounds = rounds
        self._context = context

    def sync(self, version: int) -> None:
        self._engine.sync(version)

    def generate(self, rollouts: Sequence[Rollout], sampling: Sampling, pause_at: int | None = None) -> None:
        """A rollout can pause only in its first reply. One that calls a tool before the pause runs to its end."""
        begun = [rollout for rollout in rollouts if rollout.finish is None]
        self._engine.generate(begun, sampling, pause_at)
        ended = [rollout for rollout in begun if rollout.finish]
        latest = {rollout: rollout for rollout in ended}
        for _ in range(self._rounds):
            latest = self._answer_calls(latest, sampling.max_tokens)
            if not latest:
                break
            self._engine.generate(list(latest.values()), sampling)
            for rollout, reply in latest.items():
                rollout.tokens += reply.tokens
                rollout.logprobs += reply.logprobs
                rollout.finish = reply.finish
        if ended:
            calls = [sum(message["role"] == "tool" for message in rollout.messages) for rollout in ended]
            self._context.metrics["tool_calls"] += calls

    def _answer_calls(self, latest: dict[Rollout, Rollout], max_tokens: int) -> dict[Rollout, Rollout]:
        """From each rollout's latest reply to its next, which is still to be sampled."""
        read = {own: self._form.read(r.prompt, r.tokens) for own, r in latest.items() if r.finish == "stop"}
        results = iter(self._form.toolbox.run([call for _, calls in read.values() for call in calls]))
        following = {}
        for rollout, (text, calls) in read.items():
            if not calls:
                continue
            own = [next(results) for _ in calls]
            self._context.metrics["tool_failures"] += [float(result.failed) for result in own]
            texts = [result.text for result in own]
            inserted = self._form.after(calls, texts)
            sequence = latest[rollout].prompt + latest[rollout].tokens + inserted
            room = min(len(rollout.prompt) + max_tokens, self._positions or 1 << 30) - len(sequence)
            if room <= 0:
                rollout.finish = "length"
                continue
            rollout.inserted[len(rollout.tokens)] = inserted
            rollout.messages += [assistant_message(text, calls), *map(tool_message, calls, texts)]
            following[rollout] = Rollout(sequence, derive_seed(rollout.seed, len(rollout.tokens)), limit=room)
        return following
