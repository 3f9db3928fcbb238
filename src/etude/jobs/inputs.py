"""A job's settings, data and rewards: all that can be read and checked without torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

from etude.config import Config, Settings, load_config
from etude.config.data_sources import SOURCE_KEYS, source_tables
from etude.config.hidden import require_secrets
from etude.config.section import AUTO, FROM_PYTHON
from etude.config.sources import INNER_PATHS
from etude.data.context import with_context
from etude.data.demonstrations import only_demonstrates
from etude.data.digests import encoded
from etude.data.media import refuse_overlooked
from etude.data.overlap import HeldOut
from etude.data.placeholders import without_placeholders
from etude.data.problems import completion_of, load_demonstrations, read_problems, showing_choices
from etude.data.seeded import seed_problems
from etude.envs.opening import open_world
from etude.envs.world import World
from etude.errors import EtudeError
from etude.models.turns import schemas_in
from etude.rewards.functions import WantsMessages, function_name
from etude.rewards.grader import Grader
from etude.rewards.types import Attempt
from etude.tasks import TASKS, Split
from etude.tasks.cases import extra_test_columns
from etude.tasks.programs import CODE_COLUMNS
from etude.types import Demonstrations, Problem
from etude.utils.console import note

if TYPE_CHECKING:
    from etude.utils.distributed import ProcessGroup

TRIAL_REPLY = "The answer is 1."
SETTLING_ROWS = 64
SPLITS: dict[str, Split] = {"data.eval": "eval", "warm_start.data": "demonstrations"}


@dataclass(frozen=True)
class Inputs:
    config: Config
    objects: dict[str, Any]
    """What came from Python as an object, by setting. The config holds a description in its place."""
    settings: Settings
    """What the config was made from."""
    processes: "ProcessGroup | None" = None
    _read: dict[str, list[Problem]] = field(default_factory=dict, init=False, repr=False, compare=False)
    _finished: dict[str, list[Problem]] = field(default_factory=dict, init=False, repr=False, compare=False)

    def source(self, key: str) -> Any:
        """What a setting points at: an object, a name, or None."""
        require_secrets(self.config, key)
        value: Any = self.config
        for part in key.split("."):
            value = getattr(value, part)
        for entry in value if isinstance(value, list) else [value]:
            entry = entry["use"] if isinstance(entry, dict) else getattr(entry, "use", entry)
            if key not in self.objects and entry and entry.startswith(FROM_PYTHON):
                rewards = key != "reward.use" and "reward.use" not in self.objects and self.config.reward.use
                also = " So was reward.use." if any(name.startswith(FROM_PYTHON) for name in rewards or ()) else ""
                raise EtudeError(
                    f"This run's {key} was a Python object. Give it again, or set {key} to a name or file.{also}"
                )
        return self.objects.get(key, value)

    def settle_reward(self) -> None:
        """Record the reward as `none` if the job names none, and its rows hold only replies to imitate."""
        config = self.config
        is_named = config.reward.use or config.judge.rubric or self.source_rewards() or config.data.train in list(TASKS)
        if config.imitation.use and not is_named and (rows := self.as_read("data.train")):
            config.reward.use = ["none"] * only_demonstrates(rows[:SETTLING_ROWS], config.data)

    def forgo_search(self) -> None:
        """Settle rollout.distinct=auto as false, for rows that hold right replies, which no search need find."""
        if self.settings.get("rollout.distinct") in (None, AUTO):
            independent = load_config(self.settings | {"rollout.distinct": False})
            self.config.rollout, self.config.objective = independent.rollout, independent.objective

    def problems(self, key: str) -> list[Problem]:
        """A setting's rows as the model is to see them, less those that no reply could get right."""
        if key not in self._finished:
            self._finished[key] = [
                problem
                for name, rows in groupby(self.as_read(key), lambda problem: problem.source)
                for problem in self._finish(list(rows), name)
            ]
        return self._finished[key]

    def as_read(self, key: str) -> list[Problem]:
        """A setting's rows, before any is left out. They are read once, as a generator gives them only once."""
        if key == "warm_start.data":
            return [problem for problem, _ in self._demonstrations]
        if key not in self._read:
            self._read[key] = self._load(key)
        return self._read[key]

    def _load(self, key: str) -> list[Problem]:
        source = self.source(key)
        config = self.config
        if source is None and key in SOURCE_KEYS and config.has_seeds:
            held_out = key == "data.eval"
            return seed_problems(config.environment.eval_seeds if held_out else config.environment.seeds, held_out)
        if key in SOURCE_KEYS and config.environment.has_data:
            return self.world.problems(held_out=key == "data.eval")
        needs_prompt = not (config.environment.use or config.agent.use) or self.world.needs_prompts
        split = SPLITS.get(key, "train")
        load = partial(read_problems, split=split, settings=config.data, needs_prompt=needs_prompt)
        if key in SOURCE_KEYS and (tables := self.tables(key)):
            loaded = {table["name"]: load(table["use"]) for table in tables}
            return [replace(problem, source=name) for name, problems in loaded.items() for problem in problems]
        return [] if source is None else load(source)

    def _finish(self, problems: list[Problem], source: str | None) -> list[Problem]:
        config = self.config
        own = {
            table.name: table.reward for table in config.data.eval_sources + config.data.train_sources if table.reward
        }
        rewards = [own[source]] if source in own else config.reward.use or ["math"]
        return self._with_context(showing_choices(without_placeholders(problems, config.data, rewards), config.data))

    def _with_context(self, problems: list[Problem]) -> list[Problem]:
        """The problems with their context columns shown. An environment gets only those that `data.context` lists."""
        settings = self.config.data
        if self.config.has_environment:
            settings = settings.model_copy(update={"context": [name for name in settings.context if name != AUTO]})
        return with_context(problems, settings, partial(self._used_columns, problems))

    def _used_columns(self, problems: list[Problem]) -> set[str]:
        """The columns that a reward or the chat template reads, in lower case."""
        rewards = (*self.config.reward.use, *self.source_rewards().values())
        code = (*CODE_COLUMNS, *extra_test_columns(problems[0].row)) if "code" in rewards else ()
        tools = ["tools"] * any(schemas_in(problem.row.get("tools")) for problem in problems)
        names = (
            *tools,
            *code,
            *self.grader.columns,
            self.config.warm_start.completion or "",
            self.config.imitation.column or "",
        )
        return {name.lower() for name in names}

    def refuse_overlooked_images(self, problems: list[Problem]) -> None:
        """For a model that sees, which must not be trained or scored blind because of a column's name."""
        if not self.config.has_environment:
            refuse_overlooked(problems, self.config.data, cache(partial(self._used_columns, problems)))

    @cached_property
    def held_out(self) -> HeldOut:
        problems = self.problems("data.eval")
        if not self.config.has_environment:
            return HeldOut(problems, lambda: {"nums", "numbers", *self._used_columns(problems)})
        # An environment may read any column. If its rows are all alike, it makes up the problems itself.
        return HeldOut(problems if len({encoded(p.row_with_images) for p in problems}) > 1 else [], None)

    def tables(self, key: str) -> list[dict[str, Any]]:
        """A table for each of a setting's several sources, with any objects in place of their descriptions."""
        sources = {"data.train": self.config.data.train_sources, "data.eval": self.config.data.eval_sources}.get(
            key, []
        )
        tables = [source.model_dump() for source in sources]
        for table, objects in zip(tables, self.objects.get(key, []) if tables else [], strict=False):
            table |= objects
        return tables

    def source_rewards(self) -> dict[str, Any]:
        tables = self.tables("data.eval") + self.tables("data.train")
        rewards = {table["name"]: table["reward"] for table in tables if table["reward"]}
        if lost := [name for name, reward in rewards.items() if str(reward).startswith(FROM_PYTHON)]:
            raise EtudeError(
                f"The reward of '{lost[0]}' was a Python object. Give it again, or name it as file.py:name."
            )
        return rewards

    @cached_property
    def _demonstrations(self) -> Demonstrations:
        config, source = self.config, self.source("warm_start.data")
        if source is None:
            return []
        if config.team.use and not config.warm_start.completion:
            problems = showing_choices(self._load("warm_start.data"), config.data)
            if completion_of(problems[0]) is None and "messages" not in problems[0].row:
                return self.world.demonstrations(problems)
        return load_demonstrations(source, config.data, config.warm_start.completion)

    @cached_property
    def demonstrated(self) -> tuple[Demonstrations, list[str]]:
        """The demonstrations that are not held out, and what to tell the user of the others."""
        if not (pairs := self._demonstrations):
            return [], []
        problems = self._with_context([problem for problem, _ in pairs])
        separated = self.held_out.separate(problems, "warm_start.data")
        return [(problems[index], pairs[index][1]) for index in separated.kept], separated.sentences

    def required(self, key: str) -> list[Problem]:
        if problems := self.problems(key):
            return problems
        if key == "data.train":
            raise EtudeError("No training data is set. Add data.train=FILE, or name a recipe from `etude recipes`.")
        raise EtudeError("No held-out data is set. Add data.eval=FILE.")

    def warm_start_data(self, bank: list[Problem] | None) -> tuple[Demonstrations, list[Problem]]:
        """The demonstrations, and the problems that `warm_start.until` is measured on."""
        demonstrations = self.demonstrated[0]
        if not (demonstrations and self.config.warm_start.until):
            return demonstrations, []
        checks = self.problems("warm_start.check_data") or bank or self.problems("data.train")
        if not checks:
            raise EtudeError("warm_start.until needs problems to measure on. Set warm_start.check_data or data.train.")
        return demonstrations, checks

    @cached_property
    def grader(self) -> Grader:
        return Grader(self.config, self.source("reward.use"), self.source_rewards())

    @cached_property
    def world(self) -> World:
        def make_grader(added: Sequence[Any]) -> Grader:
            return (
                Grader(self.config, self.source("reward.use"), self.source_rewards(), added) if added else self.grader
            )

        return open_world(self.config, self.source, make_grader)


def read_inputs(settings: Settings) -> Inputs:
    """Check the settings, with a description in place of each Python object."""
    settings = {key: _plain(value) if key in (*Config.PATHS, "out") else value for key, value in settings.items()}
    objects: dict[str, Any] = {}
    for key in Config.PATHS:
        value = settings.get(key)
        if key in ("reward.use", "tools.use") and value is not None:
            entries = list(value) if isinstance(value, list | tuple) else [value]
            entries = [dict(zip(("use", "weight"), e, strict=False)) if isinstance(e, tuple) else e for e in entries]
            uses = [entry.get("use") if isinstance(entry, dict) else entry for entry in entries]
            if any(map(callable, uses)):
                objects[key] = uses
                names = [FROM_PYTHON + function_name(use) if callable(use) else use for use in uses]
                entries = [e | {"use": n} if isinstance(e, dict) else n for e, n in zip(entries, names, strict=True)]
            settings[key] = entries
        elif key in SOURCE_KEYS and (tables := source_tables(value)):
            given = [{k: table[k] for k in INNER_PATHS if not isinstance(table.get(k), str | None)} for table in tables]
            described = [{k: FROM_PYTHON + function_name(value) for k, value in part.items()} for part in given]
            settings[key] = [table | part for table, part in zip(tables, described, strict=True)]
            objects |= {key: given} if any(given) else {}
        elif key == "callbacks" and value is not None:
            entries = list(value) if isinstance(value, list | tuple) else [value]
            settings[key] = list(map(_described_callback, entries))
            objects |= {key: entries} if settings[key] != entries else {}
        elif key == "team.models" and isinstance(value, list | tuple):
            settings[key] = list(map(_plain, value))
        elif not isinstance(value, str | int | float | None):
            objects[key] = value
            name = function_name(value) if key.endswith(".use") else getattr(value, "name_or_path", "")
            settings[key] = FROM_PYTHON + (name or key.rpartition(".")[2])
    return Inputs(load_config(settings), objects, settings)


def _described_callback(entry: Any) -> Any:
    if isinstance(entry, dict):
        return entry | ({"use": _described_callback(entry["use"])} if "use" in entry else {})
    return entry if isinstance(entry, str | int | float | None) else FROM_PYTHON + function_name(entry)


def _plain(value: Any) -> Any:
    return value.__fspath__() if hasattr(value, "__fspath__") else value


def try_rewards(grader: Grader, problem: Problem, group: int, reply_ids: Any) -> None:
    """Grade one made-up group, so that a broken reward shows before the model loads."""
    text = problem.answer or TRIAL_REPLY
    try:
        grades = grader.grade([Attempt(problem, text, reply_ids(text))] * group)
    except WantsMessages:
        raise
    except EtudeError as error:
        if grader.asks_a_server:
            raise
        raise EtudeError(
            f"{error} This was a trial on the reply {text!r:.60}. If no model would write that, set reward.check=false."
        ) from error
    if grades[0].reward is None and not grader.asks_a_server:
        note(f"On a trial with {problem.place}, the rewards returned None. Is a `return` missing?")
    grader.take_metrics()
