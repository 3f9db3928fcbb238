"""Whether an episode is right, where an environment, an agent or a team pays."""

from dataclasses import replace

from etude.envs.spec import EnvSpec
from etude.rewards.verdicts import RIGHT, Panel, Verdicts
from etude.types import Problem, Rollout, Row

ENVIRONMENT = "the environment"
SUCCESS = f"{ENVIRONMENT}/acc"


class EpisodeVerdicts(Verdicts):
    """Judges as if the environment were one more reward, whose `acc` is its `success`."""

    def __init__(self, panel: Panel, spec: EnvSpec, named: str | None = None, threshold: float = RIGHT) -> None:
        super().__init__(
            replace(
                panel,
                weights={ENVIRONMENT: 1.0, **panel.weights},
                shared=[ENVIRONMENT, *panel.shared],
                covering=lambda problem: [ENVIRONMENT, *panel.covering(problem)],
            ),
            named,
            threshold,
        )
        self._name = spec.name
        self._has_lone_reward = spec.kind != "team"
        """False for a team, whose reward is a mean over its roles, and says nothing of success even if it is 1."""

    def scores_of(self, rollout: Rollout) -> Row:
        reward = rollout.reward if self._has_lone_reward else None
        return rollout.details | {ENVIRONMENT: reward, SUCCESS: rollout.success}

    def _verdict(self, problem: Problem, details: Row) -> bool | None:
        if ENVIRONMENT in self._gives_acc and not self._named:
            return bool(details[SUCCESS])  # Many environments report only their wins.
        return super()._verdict(problem, details)

    def explanation(self) -> str | None:
        deciders, name = self._deciders(self._panel.shared), self._name
        if self._named:
            return super().explanation()
        if ENVIRONMENT in self._gives_acc:
            return None
        if not (self._has_lone_reward and deciders):
            return f"{name} has not reported `success`, so there is no accuracy, and the run goes by reward."
        return (super().explanation() or "").replace(f"'{ENVIRONMENT}'", name) or None

    @property
    def metrics(self) -> Row:
        is_own = ENVIRONMENT in self._gives_acc and not self._named
        return {key: value for key, value in super().metrics.items() if not (is_own and key == "judge")}
