"""Episodes that cannot be scored, as when they raise or hang: a few are left out, and many stop the run."""

from collections import deque
from collections.abc import Sequence
from typing import Literal

from etude.errors import EtudeError
from etude.utils.console import note

Kind = Literal["raised", "hung", "context", "refused"]
KINDS: tuple[Kind, ...] = ("raised", "hung", "context")
# The share of failures is taken over at least so many episodes, where there have been that many.
WINDOW = 64


class EpisodeFailure(EtudeError):
    """Why an episode cannot be scored."""

    def __init__(self, message: str, kind: Kind = "raised") -> None:
        super().__init__(message)
        self.kind = kind

    @classmethod
    def of(cls, error: EtudeError) -> "EpisodeFailure":
        if isinstance(error, EpisodeFailure):
            return error
        failure = cls(str(error))
        failure.__cause__ = error.__cause__ or error
        return failure


class FailureWatch:
    """Stops the run once more than `limit` of the latest episodes have failed. `setting` names that limit."""

    def __init__(self, limit: float, setting: str) -> None:
        self._limit, self._setting = limit, setting
        self._latest: deque[bool] = deque(maxlen=WINDOW)
        self._told: set[Kind] = set()

    def observe(self, outcomes: Sequence[EpisodeFailure | None]) -> None:
        """Take in a batch's episodes, each as its failure or None."""
        # A server's refusals are no fault of the environment, and its client stops a run that meets nothing else.
        failures = [outcome for outcome in outcomes if outcome and outcome.kind != "refused"]
        failed = [outcome is not None for outcome in outcomes if not outcome or outcome.kind != "refused"]
        self._latest.extend(failed)
        recent = max(failed, list(self._latest), key=len)
        if failures and sum(recent) > self._limit * len(recent):
            raise EtudeError(
                f"{sum(recent)} of the last {len(recent)} episodes failed, which is more than "
                f"{self._setting} = {self._limit:g} allows. {failures[0]}"
            ) from failures[0]
        for failure in filter(None, outcomes):
            if failure.kind not in self._told:
                self._told.add(failure.kind)
                note(f"An episode is left out, and `failed/{failure.kind}` counts the like. {failure}")
