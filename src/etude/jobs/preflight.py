"""Checks of rewards, environments and prompts, which need a tokenizer but no weights."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from etude.config import Config
from etude.errors import EtudeError
from etude.jobs.inputs import Inputs, try_rewards
from etude.rewards.right_replies import ReplyGrader, RightReplies
from etude.types import ACTOR, Demonstrations, Problem
from etude.utils.console import note

if TYPE_CHECKING:
    from etude.models.source import ModelSource
    from etude.training.policies import Policies


@dataclass(frozen=True)
class Cleared:
    sets: list[list[Problem]]
    """The problems of each set that fit the model."""
    sources: list["ModelSource"]
    load: Callable[[bool], "Policies"]
    """The function that loads the models. Its argument says whether they are to be trainable."""


@contextmanager
def preflight(inputs: Inputs, demonstrations: Demonstrations, *sets: list[Problem]) -> Iterator[Cleared]:
    config = inputs.config
    with closing(inputs.world) as world:
        for problems in filter(None, sets):
            world.check(problems)
        if config.reward.check:
            world.rehearse(sets[0][0])
        toolbox = world.toolbox(inputs.source("tools.use"))

        from etude.training.planning import measure_prompts
        from etude.training.policies import Policies
        from etude.training.serving import check_engine

        sources = model_sources(inputs)
        first, distinct = next(iter(sources.values())), list(dict.fromkeys(sources.values()))
        for problems in sets if first.prompter.sees else ():
            inputs.refuse_overlooked_images(problems)
        check_engine(config, [*sources.values()])
        world.offer_tools(toolbox, first.prompter)
        openings = [_fitting(problems, world.openings(problems), first, config) for problems in sets]
        kept = [[problem for problem, _ in pairs] for pairs in openings]
        for source in distinct:
            measure_prompts(source, [opening for _, opening in openings[0]])
            _check_lengths(demonstrations, source)
        if config.reward.check and world.grader and world.can_try_rewards:
            try_rewards(world.grader, kept[0][0], config.rollout.group, first.prompter.encode_text)
        yield Cleared(kept, distinct, partial(Policies, config, sources, world))


def check_replies(inputs: Inputs, cleared: Cleared, is_new: bool) -> tuple[ReplyGrader | None, list[RightReplies]]:
    """What grades the rows' own replies, and the columns that hold right ones. A run with no reward has neither."""
    from etude.training import demonstrations

    config, (bank, held_out, _), source = inputs.config, cleared.sets, cleared.sources[0]
    if config.only_imitates:
        if config.optim.lr != "auto":
            raise EtudeError(f"With no reward, optim.lr does nothing. Give imitation.lr={config.optim.lr:g} instead.")
        for problem in (*bank, *held_out):
            demonstrations.check_conversation(problem, config.imitation.column, source.prompter, source.context)
        return None, []
    grade = ReplyGrader(inputs.grader, source.prompter.encode_reply)
    found = demonstrations.find_right_replies(config, grade, bank)
    if is_new and config.reward.check and not found and (warning := demonstrations.wrong_answers_note(grade, bank)):
        note(warning)
    return grade, found


def model_sources(inputs: Inputs) -> dict[str, "ModelSource"]:
    """Each policy's model, by the policy's name."""
    from etude.models.source import ModelSource

    config = inputs.config
    names = inputs.world.spec().roles if config.team.policies == "per-role" else [ACTOR]
    models = config.team.models or [inputs.source("model")] * len(names)
    tokenizer = inputs.source("tokenizer")
    counts = Counter(models).items()
    distinct = {model: ModelSource(model, tokenizer, config, inputs.processes, count) for model, count in counts}
    return {name: distinct[model] for name, model in zip(names, models, strict=True)}


def _fitting(
    problems: list[Problem], shown: list[Problem], source: "ModelSource", config: Config
) -> list[tuple[Problem, Problem]]:
    """The problems within data.max_prompt_tokens, each with how it is `shown`. One that leaves no room is an error."""
    wanted, room = config.data.max_prompt_tokens, (source.context or 1 << 30) - 1
    kept = []
    for problem, opening in zip(problems, shown, strict=True):
        length = source.prompter.overlong(opening, min(wanted or room, room))
        if length is None:
            kept.append((problem, opening))
        elif not wanted:
            raise EtudeError(
                f"The prompt of {problem.place} is too long: it has {length}, and the model reads at most "
                f"{source.context} tokens, the reply included. Shorten it, or set "
                "data.max_prompt_tokens to skip such rows."
            )
    if problems and not kept:
        raise EtudeError(
            f"Every prompt is too long, from {problems[0].place} on: the limit is {min(wanted or room, room)} tokens."
        )
    if len(kept) < len(problems):
        note(f"Skipping {len(problems) - len(kept)} of {len(problems)} problems, whose prompts are too long.")
    return kept


def _check_lengths(demonstrations: Demonstrations, source: "ModelSource") -> None:
    from etude.training.demonstrations import demonstration

    for problem, reply in demonstrations:
        if source.context and source.prompter.overlong(
            problem, source.context - len(reply.encode(errors="replace")) - 1
        ):
            demonstration(problem, reply, source.prompter, source.context)
