"""A run's progress, kept so that whatever stops it, the last whole step can be saved."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from torch import Tensor

from etude.errors import EtudeError
from etude.learner.learner import saved_weights
from etude.models.policy import Policy
from etude.runs import checkpoints, fallbacks, saved_models
from etude.runs.folder import RunFolder
from etude.runs.stored import LEARNER, Stored
from etude.runs.upgrade.states import upgraded_states
from etude.training.policies import Policies
from etude.training.writing import BackgroundWriter
from etude.types import ACTOR, Row, State, Stateful
from etude.utils.console import note
from etude.utils.files import discard
from etude.utils.interrupts import uninterrupted

CALLBACK = "callback."


@dataclass
class Tally:
    """A run's totals so far."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    unwritten: Row | None = None
    """The last step's metrics, while they wait for its evaluation."""


class RunState:
    def __init__(
        self, folder: RunFolder, policies: Policies, parts: Mapping[str, Stateful], writer: BackgroundWriter
    ) -> None:
        """`parts` holds everything that has a state, other than the learners."""
        self.tally = Tally()
        self.weights_replaced = False
        """Whether the weights have changed without a step, since the last checkpoint."""
        self._folder, self._policies, self._parts, self._writer = folder, policies, parts, writer
        self._learners = {LEARNER + name: learner for name, learner in policies.learners.items()}
        self._saved: Tally | None = None
        """The tally of the last checkpoint, which may still be being written."""
        self._snapshot: dict[str, State] | None = None
        """The parts' states after the last whole step. None while the learners are between two steps."""
        self.take_snapshot()

    def take_snapshot(self, prefix: str = "") -> None:
        """Note the states of the parts whose names begin with `prefix`, for the next checkpoint."""
        fresh = {name: part.state() for name, part in self._parts.items() if name.startswith(prefix)}
        self._snapshot = (self._snapshot or {}) | fresh

    @contextmanager
    def updating(self) -> Iterator[dict[str, State]]:
        """Yields the last snapshot, which stays good if the update fails before it has changed a learner."""
        before, self._snapshot = self._snapshot, None
        assert before
        progress = [learner.progress for learner in self._learners.values()]
        try:
            yield before
        except BaseException:
            # Other processes may be waiting inside the update, and could take no part in a save.
            unchanged = progress == [learner.progress for learner in self._learners.values()]
            if unchanged and self._policies.processes.size == 1:
                self._snapshot = before
            raise

    def finish_step(self, before: Mapping[str, State], failed: Collection[str] = ()) -> None:
        """Take a step's snapshot. A part that `failed` in it, or cannot give its state, keeps that of `before`."""
        snapshot, faults = dict(before), []
        for name in (name for name in self._parts if name not in failed):
            try:
                snapshot[name] = self._parts[name].state()
            except EtudeError as error:
                faults.append(error)
        self._snapshot = snapshot
        if faults:
            raise faults[0]

    @property
    def can_save(self) -> bool:
        return self._snapshot is not None

    def saved_tensors(self) -> Path | None:
        """The file of a checkpoint that holds the weights as they are, or will once the writer is done."""
        if self._saved and self._saved.step == self.tally.step and not self.weights_replaced:
            return checkpoints.path_of(self._folder.checkpoints, self.tally.step) / checkpoints.TENSORS
        return None

    def save(self, with_model: bool = False) -> Path | None:
        """Begin a checkpoint. Returns the folder that the writer will make, or None if there is nothing new to save."""
        self._writer.wait()
        if self._saved == self.tally or self._snapshot is None:
            return None
        with uninterrupted():
            path = checkpoints.path_of(self._folder.checkpoints, self.tally.step)
            write, before = self._prepare(path, self._snapshot, with_model), (self._saved, self.weights_replaced)

            def write_or_forget() -> None:
                try:
                    write()
                except BaseException:
                    self._saved, self.weights_replaced = before
                    raise
                fallbacks.shrink(self._folder.fallback)

            self._saved, self.weights_replaced = replace(self.tally), False
            self._writer.submit(write_or_forget)
        return path

    def _prepare(self, path: Path, snapshot: dict[str, State], with_model: bool) -> Callable[[], None]:
        """Take all that the checkpoint needs from the run. Returns the work that is left for another thread."""
        step, has_tensors = self.tally.step, path.exists() and not self.weights_replaced
        model = path if has_tensors else path.with_name(".model")
        if with_model:
            if not has_tensors and model.exists():
                discard(model)
            with saved_models.saving(model, {"step": step}) as partial_model, self._policies.averaged():
                self._policies.export(partial_model)
        states = snapshot | {"tally": asdict(self.tally), "logs": self._folder.flush()}
        tensors, values = checkpoints.split(states | {name: part.state() for name, part in self._learners.items()})
        if has_tensors:
            return partial(checkpoints.save_values, path, values)
        tensors, keep = self._writer.on_host(tensors), self._policies.config.checkpoint.keep
        return partial(checkpoints.save, path.parent, step, tensors, values, keep, model if with_model else None)

    def resume(self) -> bool:
        """Take up the last checkpoint, if there is one, and drop the rows that were written after it."""
        states = checkpoints.load_latest(self._folder.checkpoints)
        self._folder.go_back_to(states["tally"]["step"] if states else 0)
        self._folder.rewind(states["logs"] if states else {})
        if states is None:
            self._folder.fallback.unlink(missing_ok=True)  # It may be of a start with other settings.
            saved_models.withdraw(self._folder.best)
            return False
        states = upgraded_states(self._folder.manifest(), states, self._snapshot or {})
        for name, part in {**self._parts, **self._learners}.items():
            if name in states or not name.startswith(CALLBACK):  # A callback may be new to the run.
                part.restore(states[name])
        self._policies.sync()
        self.tally = Tally(**states["tally"])
        self._saved = replace(self.tally)
        self.take_snapshot()
        return True


def load_checkpoint_weights(policies: Policies, stored: Stored) -> None:
    states = stored.states()
    for name, worker in policies.workers.items():
        # Each role's policy may start from a shared one.
        state = states.get(LEARNER + name) or states.get(LEARNER + ACTOR)
        if state is None:
            raise EtudeError(f"{stored.folder.path} has no policy '{name}'. Keep its team.policies and team.use.")
        worker.load(check_fit(saved_weights(state), worker.policy, f"The checkpoint of {stored.folder.path}"))
        worker.sync()
    note(f"Using the checkpoint of step {states['tally']['step']}.")


def check_fit(weights: dict[str, Tensor], policy: Policy, what: str) -> dict[str, Tensor]:
    differing = sorted(weights.keys() ^ policy.masters.keys())
    if not (differing or policy.is_sharded):
        differing = [name for name, master in policy.masters.items() if weights[name].shape != master.shape]
    if differing:
        raise EtudeError(
            f"{what} does not fit this model: they differ in {differing[0]}. Keep that run's model and LoRA settings, "
            "or use `etude export --merge` and name the result in `model`."
        )
    return weights
