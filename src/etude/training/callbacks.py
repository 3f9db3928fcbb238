"""Passes each event to the user's callbacks, and each row of metrics to the terminal, the trackers and the report."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from etude.config import Config
from etude.errors import EtudeError
from etude.protocols import Callback
from etude.runs.diagnosis import Diagnosis
from etude.runs.events import events
from etude.runs.folder import RunFolder
from etude.runs.one_reply import one_reply_finding
from etude.runs.pages import Refresher
from etude.runs.progress import Progress
from etude.runs.report import write_report
from etude.runs.trackers import Trackers
from etude.types import Group, Row, copied
from etude.utils import plugins
from etude.utils.console import note


class Terminal(Callback):
    """Shows the progress, and says what the safeguards did and what looks wrong."""

    def __init__(self, config: Config, progress: Progress, earlier: list[Row]) -> None:
        self._config, self._progress, self._diagnosis = config, progress, Diagnosis(earlier)
        self._had_one_reply = False

    def on_log(self, metrics: Row) -> None:
        # The run's conclusion follows its last step, and gives the findings that hold then.
        is_last = "stopped" in metrics or self._config.is_over(metrics["step"], metrics["tokens"])
        if (finding := one_reply_finding([metrics])) and not (self._had_one_reply or is_last):
            note(finding)
        if finding or "eval_accuracy" in metrics:  # It is said again only after an evaluation without it.
            self._had_one_reply = bool(finding)
        self._progress.show_row(metrics)
        if math.isnan(metrics.get("grad_norm") or 0):
            note(f"Step {metrics['step']}'s gradient was not finite, so that update was skipped.")
        for finding in events(metrics) + ([] if is_last else self._diagnosis.news(metrics)):
            note(finding)


class LiveReport(Callback):
    def __init__(self, folder: RunFolder) -> None:
        self._refresh = Refresher(partial(write_report, folder))

    def on_log(self, metrics: Row) -> None:
        self._refresh()


class Callbacks(Callback):
    """All of a run's callbacks as one."""

    def __init__(self, users: Mapping[str, Callback]) -> None:
        self._users = list(users.values())
        self._built_in: list[Callback] = []

    @contextmanager
    def logging(self, config: Config, folder: RunFolder, step: int, label: str) -> Iterator[None]:
        """Open the built-in callbacks, for a run that goes on from this step."""
        rows = folder.read_metrics()
        with (
            closing(Trackers(config, rows[-1]["step"] + 1 if rows else 0)) as trackers,
            Progress(label, step, config.steps, config.token_limit) as progress,
        ):
            self._built_in = [Terminal(config, progress, rows), trackers, LiveReport(folder)]
            yield

    def on_batch(self, groups: Sequence[Group]) -> None:
        for callback in self._users:
            callback.on_batch(groups)

    def rate_share(self) -> float:
        shares = [callback.rate_share() for callback in self._users]
        if bad := [share for share in shares if not (isinstance(share, int | float) and 0 <= share < math.inf)]:
            raise EtudeError(f"A callback's rate_share returned {bad[0]!r:.60}. It must give a number of 0 or more.")
        return math.prod(shares)

    def wants_evaluation(self, metrics: Row) -> bool:
        answers = [callback.wants_evaluation(copied(metrics)) for callback in self._users]  # Each must be asked.
        return any(answers)

    def wants_checkpoint(self) -> bool:
        answers = [callback.wants_checkpoint() for callback in self._users]
        return any(answers)

    def on_step(self, metrics: Row) -> bool:
        """Every callback is asked whether to stop. Each may add entries to the row, but not change any."""
        stops = False
        for callback in self._users:
            stops |= bool(callback.on_step(seen := copied(metrics)))
            added = seen | dict(callback.metrics)
            metrics |= {name: _plain(value) for name, value in added.items() if name not in metrics}
        return stops

    def on_log(self, metrics: Row) -> None:
        for callback in self._built_in + self._users:
            callback.on_log(copied(metrics))
            if "eval_accuracy" in metrics:
                callback.on_evaluation(copied(metrics))

    @property
    def hear_of_checkpoints(self) -> bool:
        owners = (getattr(callback, "__wrapped__", callback) for callback in self._users)
        methods = (plugins.method(owner, Callback, "on_checkpoint") for owner in owners)
        return any(getattr(method, "__func__", None) is not Callback.on_checkpoint for method in methods)

    def on_checkpoint(self, step: int, folder: Path) -> None:
        for callback in self._users:
            callback.on_checkpoint(step, folder)

    def on_end(self, model: Path) -> None:
        for callback in self._users:
            callback.on_end(model)

    def close(self) -> None:
        with ExitStack() as stack:
            for callback in self._users:
                stack.callback(callback.close)


def _plain(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else value
