"""The settings that `etude train` and `etude discover` share."""

from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator

from etude.config.agents import Isolation
from etude.config.section import Count, Section

TRACKERS = ("tensorboard", "wandb", "mlflow", "trackio")


class Tracker(Section):
    use: list[str] = []
    """Any of `tensorboard`, `wandb`, `mlflow` and `trackio`."""
    project: Annotated[str, Field(min_length=1)] = "etude"
    """The project, or MLflow's experiment."""

    @field_validator("use", mode="before")
    @classmethod
    def _known(cls, given: Any) -> Any:
        names = [name for name in (given if isinstance(given, list) else [given]) if name != "none"]
        if any(name not in TRACKERS for name in names):
            raise ValueError(f"the trackers are {', '.join(TRACKERS)}")
        return list(dict.fromkeys(names))


class BaseConfig(Section):
    """A command's settings. Its fields are single settings and sections of them."""

    COMMAND: ClassVar[str]
    PATHS: ClassVar[tuple[str, ...]]
    """The settings that may name a file, which is then looked for beside the settings file."""
    MAY_CHANGE: ClassVar[tuple[str, ...]] = ("out", "sandbox", "tracker")
    """The settings and whole sections that may differ when a run resumes, since they do not decide what it learns."""

    out: Annotated[str, Field(min_length=1)] = "runs/etude"
    """The run's folder. With a file or a recipe called NAME, it defaults to `runs/NAME`."""
    seed: Count = 0
    """The seed of the problems' order, the sampling and new weights."""
    sandbox: Isolation = Isolation()
    tracker: Tracker = Tracker()

    @classmethod
    def may_change(cls, key: str) -> bool:
        return key in cls.MAY_CHANGE or key.partition(".")[0] in cls.MAY_CHANGE

    def recorded(self) -> dict[str, Any]:
        """The settings as a run stores them."""
        return self.model_dump(exclude_none=True)
