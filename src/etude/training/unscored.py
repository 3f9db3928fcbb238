"""Stopping a run whose rewards give None."""

from collections import Counter
from collections.abc import Callable, Sequence

from etude.errors import EtudeError
from etude.types import Group, Problem, State

# A run stops after so many steps in a row with nothing scored, if by then this many problems should have had a score.
STEPS, PROBLEMS = 5, 32
# One of several rewards may be meant for a few rows. It must score one of this many problems, or of the whole bank.
MANY_PROBLEMS = 1024
# If the run ends sooner, it must have scored one of this many.
PROBLEMS_BY_THE_END = 64
ADVICE = "Is a `return` missing? Try it on rows that have a `completion`, with `etude inspect`."


def nothing_scored(rewards: Sequence[str], failure: str | None, where: str) -> EtudeError:
    if failure or not rewards:
        return EtudeError(f"No episode {where} was scored. {failure or ''}".strip())
    names = " and ".join(f"'{name}'" for name in rewards)
    return EtudeError(f"The reward{'s' * (len(rewards) > 1)} {names} returned None for every reply {where}. {ADVICE}")


class UnscoredWatch:
    def __init__(self, covering: Callable[[Problem], list[str]], bank_size: int) -> None:
        """`covering` names the rewards that are asked about a problem."""
        self._covering, self._bank_size = covering, bank_size
        self._problems = self._scored = 0
        self._steps_since = self._problems_since = 0
        """The steps and problems since the last step in which something was scored."""
        self._asked: Counter[str] = Counter()
        """For each reward, how many problems it has been asked about."""
        self._answered: set[str] = set()

    def observe(self, groups: Sequence[Group]) -> None:
        played = [group for group in groups if group.weight]
        if scored := sum(bool(group.scored) for group in played):
            self._problems += self._problems_since + len(played)
            self._scored += scored
            self._steps_since = self._problems_since = 0
        else:
            self._steps_since += 1
            self._problems_since += len(played)
        for group in played:
            for name in self._covering(group.problem):
                if scores := [rollout.details[name] for rollout in group.rollouts if name in rollout.details]:
                    self._asked[name] += 1
                    self._answered |= {name for score in scores if score is not None}

    def check(self, groups: Sequence[Group], is_last: bool) -> None:
        """Raise if the run cannot be learning from its rewards. `groups` are the latest batch's."""
        expected = self._problems_since * (self._scored / self._problems if self._scored else 1)
        if (self._steps_since >= STEPS and expected >= PROBLEMS) or (is_last and expected and not self._scored):
            failure = next((r.details["failure"] for g in groups for r in g.rollouts if "failure" in r.details), None)
            span = f"{self._steps_since} steps" if self._steps_since > 1 else "step"
            raise nothing_scored(list(self._asked), failure, f"in the last {span}")
        enough = min(self._bank_size, PROBLEMS_BY_THE_END if is_last else MANY_PROBLEMS)
        for name, count in self._asked.items() if self._scored else ():
            if name not in self._answered and count >= (enough if is_last else max(enough, PROBLEMS_BY_THE_END)):
                error = nothing_scored([name], None, f"to {count} problems")
                raise EtudeError(f"{error} If it is meant to add nothing there, return 0 or leave it out.")

    def state(self) -> State:
        counts = [self._problems, self._scored, self._steps_since, self._problems_since]
        return {"scored": counts, "asked": dict(self._asked), "answered": sorted(self._answered)}

    def restore(self, state: State) -> None:
        self._problems, self._scored, self._steps_since, self._problems_since = state["scored"]
        self._asked, self._answered = Counter(state["asked"]), set(state["answered"])
