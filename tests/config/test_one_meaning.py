"""A value means the same whether it is typed or not, and changing one setting changes no other choice."""

import random
import re
from contextlib import suppress
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
from small_runs import lay_out

import etude
from etude import EtudeError
from etude.algorithms.built_in import ALLOCATORS, CURRICULA
from etude.algorithms.objectives import OBJECTIVES
from etude.config import Config, SearchConfig, load_as, load_config, read_settings
from etude.config.methods import METHODS, OSMD
from etude.config.sources import KEYS, flatten, override
from etude.jobs.comparing import arm_settings, make_arms
from etude.runs.folder import RunFolder

# Values for the settings whose types and defaults suggest none.
EXAMPLES = {f"{name}.use": list(method.BUILT_IN) for name, method in METHODS.items()} | {
    "team.use": ["plan-path"],
    "environment.use": ["game.py:Game"],
    "agent.use": ["agent.py:play"],
    "engine.url": ["http://localhost:8000"],
    "device": ["cpu"],
    "callbacks": [["a.py:Stop"]],
}
# What `auto` may follow: whether the job is a team's, and whether its problems are seeds.
OF_THE_JOB = {"team.use": {"objective.use", "curriculum.use"}, "environment.use": {"curriculum.use"}}
OF_THE_JOB["data.train"] = {"curriculum.use"}
# Imitation is for questions, and for a job that leaves its methods to Etude.
RULE_OUT_IMITATION = ("team.use", "environment.use", "agent.use", "tools.use", "tools.mcp", "warm_start.data")
for key in (*RULE_OUT_IMITATION, "objective.use"):
    OF_THE_JOB[key] = OF_THE_JOB.get(key, set()) | {"imitation.use"}
# Distinct replies are for short ones, with the default objective and allocator, and they take a larger batch.
SIZES = {"rollout.problems", "rollout.group"}
for key in (*RULE_OUT_IMITATION[:-1], "objective.use", "allocation.use", "rollout.max_tokens", "safeguards.explore"):
    OF_THE_JOB[key] = OF_THE_JOB.get(key, set()) | SIZES | {"rollout.distinct"}
OF_THE_JOB["rollout.distinct"] = SIZES
# A team explores only where its moves' candidates are distinct.
for key in ("team.method", "rollout.distinct", "rollout.max_tokens", "allocation.use"):
    OF_THE_JOB[key] = OF_THE_JOB.get(key, set()) | {"objective.use", "rollout.distinct"}
# The curator has a payoff, which is the paper's if its network is set.
for key in ("curriculum.use", "curriculum.prior", "team.use", "environment.use", "data.train"):
    OF_THE_JOB[key] = OF_THE_JOB.get(key, set()) | {"curriculum.payoff"}
OF_THE_JOB |= {f"curriculum.{name}": {"curriculum.payoff"} for name in OSMD}
# Two names for one choice.
SAME_CHOICE = {"safeguards.explore": {"objective.use"}, "objective.use": {"safeguards.explore"}}


def literals(kind):
    return (
        get_args(kind) if get_origin(kind) is Literal else [value for own in get_args(kind) for value in literals(own)]
    )


def values(key):
    return EXAMPLES.get(key) or [*literals(KEYS[key].annotation), True, False, 0, 2, 0.25, 2000, "x", ["x"], {"x": 1}]


def meaning(settings):
    """Every choice that the settings come to, or None if they are refused."""
    with suppress(EtudeError):
        training, search = (
            load_as(schema, {key: value for key, value in settings.items() if key.split(".")[0] in schema.model_fields})
            for schema in (Config, SearchConfig)
        )
        search.ppo = search.ppo.for_actions(6, discrete=False)
        return flatten(training.model_dump() | search.model_dump())


def jobs(count):
    """The defaults, and then valid settings at random, most with some methods named."""
    rng = random.Random(0)
    for number in range(count):
        settings = {}
        for key in [*rng.sample(list(EXAMPLES), 4), *rng.sample(list(KEYS), 8)] * bool(number):
            changed = settings | {key: rng.choice(values(key))}
            settings = changed if meaning(changed) else settings
        yield settings


def test_typing_any_default_changes_nothing():
    for settings in [*jobs(6), read_settings("chains")]:
        meant = meaning(settings)
        for key in KEYS.keys() - settings.keys():
            assert meaning(settings | {key: KEYS[key].get_default()}) == meant, (key, settings)


def test_changing_any_setting_changes_no_other():
    rng = random.Random(0)
    for settings in jobs(2):
        before = meaning(settings)
        for key in KEYS:
            for value in EXAMPLES.get(key) or rng.sample(values(key), len(values(key))):
                if (after := meaning(settings | {key: value})) and after != before:
                    follow = OF_THE_JOB.get(key, set()) | SAME_CHOICE.get(key, set())
                    follow |= {"ppo.minibatches"} if key in ("ppo.envs", "ppo.horizon") else set()  # It divides them.
                    assert {name for name in KEYS if after[name] != before[name]} <= {key, *follow}, (value, settings)
                    if key not in EXAMPLES:
                        break


def test_no_module_asks_whether_a_setting_was_typed():
    asking = re.compile(r"model_fields_set|exclude_unset")
    files = [file.name for file in Path(etude.__file__).parent.rglob("*.py") if asking.search(file.read_text("utf-8"))]
    assert files == ["seats.py"]  # Of another library's settings.


@pytest.mark.parametrize(
    ("settings", "objective", "curriculum"),
    [
        ({}, "explore", "curator"),
        ({"optim.lr": 1e-5, "allocation.use": "pair"}, "explore", "curator"),
        ({"team.use": "plan-path"}, "rloo", "uniform"),
        ({"environment.use": "game.py:Game"}, "explore", "uniform"),
        ({"safeguards.explore": False}, "rloo", "curator"),
        ({"team.use": "plan-path", "safeguards.explore": True}, "explore", "uniform"),
    ],
)
def test_auto_is_recorded_as_what_it_became(settings, objective, curriculum):
    recorded = flatten(load_config(settings).recorded())
    assert (recorded["objective.use"], recorded["curriculum.use"]) == (objective, curriculum)
    assert load_config(recorded) == load_config(settings)


def test_the_settings_list_the_methods_that_there_are():
    for name, made in (("objective", OBJECTIVES), ("curriculum", CURRICULA), ("allocation", ALLOCATORS)):
        assert METHODS[name].BUILT_IN.keys() == {"auto", *made}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"allocation.budget": 0.3}, "allocation.budget is for pair, two-level, vip, and allocation.use is 'auto'"),
        ({"curriculum.use": "guided", "curriculum.prior": 0}, "curriculum.prior is for curator,"),
        ({"team.use": "plan-path", "curriculum.prior": 0}, "curriculum.use is 'uniform'"),
        ({"objective.use": "sapo", "objective.clip_low": 0.1}, "clear the setting with objective.clip_low="),
        ({"objective.teacher": "tiny"}, "objective.teacher is for distill,"),
        ({"curriculum.args.size": 3}, "curriculum.args is for a class of your own,"),
    ],
)
def test_a_setting_of_a_method_that_is_not_in_use_is_refused(settings, message):
    with pytest.raises(EtudeError, match=re.escape(message)):
        load_config(settings)


@pytest.mark.parametrize("name", ["countdown", "chains"])
def test_a_method_that_is_replaced_takes_its_settings_with_it(name):
    for use in CURRICULA:
        assert load_config(override(read_settings(name), {"curriculum.use": use})).curriculum.use == use
    assert "curriculum.prior" in override({"curriculum.prior": 0}, {"curriculum.use": "curator"})


def test_a_comparison_gives_a_methods_settings_to_the_arms_that_use_it():
    def budgets(varied):
        changes = {"allocation.budget": 0.3}
        arms = arm_settings(override(read_settings("chains"), changes), changes, make_arms([], [varied]))
        return [load_config(arm).recorded()["allocation"].get("budget") for arm in arms.values()]

    assert budgets("allocation=auto,full,pair,vip") == [None, None, 0.3, 0.3]
    with pytest.raises(EtudeError, match=r"allocation\.budget is for pair"):
        budgets("allocation=full,dynamic")


def test_a_branch_may_use_other_methods_and_each_run_records_its_own():
    methods = {"objective": {"use": "dapo", "clip_high": 0.3}, "curriculum": {"prior": 0}}
    etude.train(lay_out(), steps=1, allocation={"use": "pair", "budget": 0.8}, **methods)
    branch = etude.train(start_from="run", out="branch", objective="auto", curriculum="guided", allocation="auto")
    manifest = RunFolder(branch.path).manifest()
    assert (manifest["settings"]["objective.use"], manifest["allocation"]) == ("explore", "skipping")
    assert not {"curriculum.prior", "allocation.budget"} & manifest["settings"].keys()
    with pytest.raises(EtudeError, match=r"objective\.use was 'dapo' and is now 'rloo'"):
        etude.train("job.toml", steps=2)
