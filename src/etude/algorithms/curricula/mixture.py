"""Several sources at set shares of each batch, with a curriculum of its own within each."""

from collections.abc import Iterable, Mapping, Sequence

from etude.protocols import Curriculum
from etude.runs.suspects import suspects_of
from etude.types import Group, Problem, State, Suspect, Update, state_under


class Mixture(Curriculum):
    def __init__(self, curricula: Mapping[str, Curriculum], weights: Mapping[str, float]) -> None:
        self._curricula = curricula
        self._shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}
        self._drawn = dict.fromkeys(curricula, 0)

    def draw(self, count: int) -> list[Problem]:
        """Each problem goes to the source that is furthest behind its share, so even a small one gets its turn."""
        before = dict(self._drawn)
        for total in range(sum(before.values()) + 1, sum(before.values()) + count + 1):
            behind = {name: share * total - self._drawn[name] for name, share in self._shares.items()}
            self._drawn[max(behind, key=behind.__getitem__)] += 1
        counts = {name: self._drawn[name] - before[name] for name in before}
        return [problem for name, some in counts.items() if some for problem in self._curricula[name].draw(some)]

    def observe(self, groups: Sequence[Group], update: Update) -> None:
        self.metrics = {}
        for name, curriculum in self._curricula.items():
            if of_source := [group for group in groups if group.problem.source == name]:
                curriculum.observe(of_source, update)
                self.metrics |= {f"source/{name}/{key}": value for key, value in curriculum.metrics.items()}

    def suspects(self) -> Iterable[Suspect]:
        return [suspect for curriculum in self._curricula.values() for suspect in suspects_of(curriculum)]

    def state(self) -> State:
        parts = {name: curriculum.state() for name, curriculum in self._curricula.items()}
        return {"drawn": dict(self._drawn)} | {
            f"{name}/{k}": v for name, part in parts.items() for k, v in part.items()
        }

    def restore(self, state: State) -> None:
        self._drawn = dict(state["drawn"])
        for name, curriculum in self._curricula.items():
            curriculum.restore(state_under(state, name))
