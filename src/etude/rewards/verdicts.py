"""Whether a reply is right, where its rewards can tell."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from etude.types import Group, Problem, Rollout, Row

# The score of a right reply, unless eval.threshold names another.
RIGHT = 1.0

Scored = tuple[Problem, Row]
"""A reply's problem, and its details: each reward's score by name, and any `acc` as 'NAME/acc'."""


@dataclass(frozen=True)
class Panel:
    """The names of a run's rewards, with their weights and the problems that they score."""

    weights: Mapping[str, float]
    verifiers: Sequence[str]
    shared: Sequence[str]
    """The rewards of every source that has none of its own."""
    covering: Callable[[Problem], list[str]]
    """The rewards that are asked about a problem."""


NO_REWARDS = Panel({}, [], [], lambda problem: [])


class Verdicts:
    """Tells right from wrong by the named reward, else a built-in verifier, an `acc`, or a lone reward of 0 or 1.

    Only its scores show that a reward is of the last two kinds, so what they have shown is remembered.
    """

    def __init__(self, panel: Panel, named: str | None = None, threshold: float = RIGHT) -> None:
        self._panel, self._named, self._threshold = panel, named, threshold
        self._graded: set[str] = set()
        """The lone rewards that have given a score other than 0 or 1."""
        self._gives_acc: set[str] = set()

    def __call__(self, replies: Sequence[Scored]) -> list[bool | None]:
        """Whether each reply is right, or None where no reward says. Any reply may change the others' verdicts."""
        for problem, details in replies:
            names = self._panel.covering(problem)
            self._gives_acc.update(name for name in names if details.get(f"{name}/acc") is not None)
            if len(names) == 1 and not self._is_told(names[0]) and details.get(names[0]) not in (None, 0, 1):
                self._graded.update(names)
        self._graded -= self._gives_acc
        return [self._verdict(*reply) for reply in replies]

    def mark(self, groups: Sequence[Group]) -> None:
        """Set `correct` on the groups' scored rollouts."""
        scored = {rollout: (group.problem, self.scores_of(rollout)) for group in groups for rollout in group.scored}
        for rollout, verdict in zip(scored, self([*scored.values()]), strict=True):
            rollout.correct = verdict

    def scores_of(self, rollout: Rollout) -> Row:
        return rollout.details

    def _verdict(self, problem: Problem, details: Row) -> bool | None:
        for name in self._deciders(self._panel.covering(problem)):
            if (score := details.get(name)) is not None:
                acc = details.get(f"{name}/acc")  # verl's scorers report it beside a shaped score.
                return bool(score >= self._threshold if acc is None else acc == 1)
        return None

    def _deciders(self, names: Sequence[str]) -> list[str]:
        """Of a problem's rewards, those that can tell right from wrong. The first that scores a reply decides."""
        if self._named and self._named in names:
            return [self._named]
        # A score of 1 that counts against a reply does not mean right.
        if len(names) == 1 and (self._is_told(names[0]) or self._panel.weights[names[0]] > 0):
            return [name for name in names if name not in self._graded]
        return [n for n in names if n in self._panel.verifiers] + [n for n in names if n in self._gives_acc]

    def _is_told(self, lone: str) -> bool:
        """Whether the settings or the reward itself say which of a lone reward's scores are right."""
        return self._threshold != RIGHT or lone in (self._named, *self._panel.verifiers, *self._gives_acc)

    def explanation(self) -> str | None:
        """What accuracy counts, or why there is none, unless that goes without saying."""
        shared, deciders = self._panel.shared, self._deciders(self._panel.shared)
        counting = f"To count a score of at least eval.threshold ({self._threshold:g}) as right, set eval.reward="
        if self._graded:
            which = "" if len(self._panel.weights) == 1 else " on its problems"
            name = min(self._graded)
            return (
                f"'{name}' gives scores other than 0 and 1, so there is no accuracy{which}, and the run goes by "
                f"reward. {counting}{name}, in a new `out` or with `etude eval RUN`."
            )
        if shared and not deciders:
            return (
                "No reward says what a right reply is, so there is no accuracy, and the run goes by reward. "
                f"{counting}{' or '.join(shared)}, in a new `out` or with `etude eval RUN`."
            )
        if not deciders or (len(shared) == 1 and deciders[0] in self._panel.verifiers):
            return None
        rule = "an `acc` of 1" if deciders[0] in self._gives_acc else f"a score of at least {self._threshold:g}"
        return f"Accuracy counts {rule} from '{deciders[0]}'."

    @property
    def metrics(self) -> Row:
        """What the scores have shown, and the `judge` that accuracy counts if a problem has several rewards."""
        deciders = self._deciders(self._panel.shared) if len(self._panel.shared) > 1 else []
        found = {
            "judge": deciders and deciders[0],
            "graded": sorted(self._graded),
            "gives_acc": sorted(self._gives_acc),
        }
        return {key: value for key, value in found.items() if value}

    def recall(self, row: Row) -> None:
        """Remember what the scores had shown before a resume, from the `metrics` in the run's latest row."""
        names = self._panel.weights.keys()
        self._gives_acc |= names & row.get("gives_acc", ())
        self._graded |= {name for name in names & row.get("graded", ()) if not self._is_told(name)}
