import json
import re
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from helpers import DR_GRPO, GRPO, RLOO, ROOT, Digits
from helpers import etude as command
from safetensors.torch import load_file
from small_runs import ROWS
from tiny_models import make_model

import etude
from etude.algorithms.allocation.design import Draws
from etude.algorithms.allocation.pair import Pair, Plan
from etude.algorithms.credit import credit
from etude.config import load_config
from etude.envs.adapters.state_passing import TeamWorld
from etude.models.prompts import Prompter
from etude.models.source import ModelSource
from etude.models.tiny import VOCABULARY, tiny_tokenizer
from etude.rollout.batches import Collector
from etude.rollout.driver import Player, finish
from etude.rollout.episode import Rules
from etude.rollout.runner import Runner
from etude.teams import Environment, Outcome, Problem
from etude.training.policies import Policies
from etude.types import Sampling

DOCS = ROOT / "docs"


class Remembering(Digits):
    def prompt(self, state, role):
        return "_".join(state)


class Scripted:
    """An engine whose replies are digits, chosen by `reply(rollout)`, three times over."""

    def __init__(self, reply):
        self.reply, self.batches = reply, []

    def generate(self, rollouts, sampling, pause_at=None):
        self.batches.append(len(rollouts))
        for rollout in (rollout for rollout in rollouts if rollout.finish is None):
            whole = rollout.tokens[:1] * 3 or [VOCABULARY.index(str(self.reply(rollout)))] * 3
            rollout.tokens = [*whole, 0][:pause_at]
            rollout.logprobs = [-1.0] * len(rollout.tokens)
            rollout.finish = "stop" if len(rollout.tokens) == 4 else None


class Team:
    """A team's collector, on a scripted engine."""

    def __init__(self, engine, make_allocator=etude.Allocator, environment=Remembering, **settings):
        config = load_config(
            {"team.use": "x", "rollout.problems": 3, "rollout.group": 4, "team.turns": 2}
            | {key.replace("__", "."): value for key, value in settings.items()}
        )
        players = {role: Player(role, Prompter(tiny_tokenizer()), engine) for role in environment.roles}
        branching = config.team.continuation if config.team.method == "at-grpo" else None
        runner = Runner(Rules(TeamWorld(config, environment()).spec(), players, branching), Sampling(8), (0,))
        self._collector = Collector(config, self, runner, lambda role: make_allocator())

    def draw(self, count):
        return [Problem(f"{n}?", None, {}, f"row {n}") for n in range(count)]

    def collect(self):
        self.batch = finish(self._collector.collect())
        return self.batch.groups


@pytest.mark.parametrize("continuation", ["greedy", "random"])
def test_a_group_is_one_problems_role_and_turn_and_the_next_role_sees_the_chosen_reply(continuation):
    engine = Scripted(lambda rollout: rollout.seed % 9)
    groups = Team(engine, team__continuation=continuation, team__alpha=2).collect()
    assert engine.batches == [12] * 4
    assert [(g.problem.place, g.labels["turn"], g.policy, g.problem_index) for g in groups] == [
        (f"row {n}", turn, role, n) for n in range(3) for turn in (1, 2) for role in Digits.roles
    ]
    for group, following in pairwise(groups):
        digits = [int(rollout.text[0]) for rollout in group.rollouts]
        team = [digit / 9 if group.policy == "high" else 1 - digit / 9 for digit in digits]
        assert [rollout.reward for rollout in group.rollouts] == pytest.approx([2 * own + 0.25 for own in team])
        assert len({tuple(rollout.prompt) for rollout in group.rollouts}) == 1
        chosen = digits[team.index(max(team)) if continuation == "greedy" else 0]
        if following.problem_index == group.problem_index:
            assert following.labels["prompt"] == f"{group.labels['prompt']}_{str(chosen) * 3}"
    assert len({rollout.seed for group in groups for rollout in group.rollouts}) == 48


def test_groups_go_by_identity_even_when_prompts_are_equal():
    groups = Team(Scripted(lambda _: 1), environment=Digits).collect()
    assert len({rollout.reward for group in groups for rollout in group.rollouts}) == 2
    assert {sample.advantage for sample in credit(groups, GRPO)} == {0}


def test_plain_grpo_has_one_baseline_an_episode():
    replies = iter("000 900 00 09".replace(" ", ""))  # Episodes of one turn, two and two.
    team = Team(Scripted(lambda _: next(replies)), team__method="grpo", rollout__problems=1, rollout__group=3)
    [group] = team.collect()
    rewards = [1 + 0.25, 0.5 + 0.25, 1 + 0.25 + 0.25]
    assert [rollout.reward for rollout in group.rollouts] == pytest.approx(rewards)
    samples = credit([group], DR_GRPO)
    gaps = [reward - sum(rewards) / 3 for reward in rewards]
    assert [sample.advantage for sample in samples] == pytest.approx([gaps[0]] * 2 + [gaps[1]] * 4 + [gaps[2]] * 4)
    assert [sample.policy for sample in samples] == ["high", "low"] * 5
    assert [len(sample.tokens) for sample in samples[2:6]] == [6, 10, 14, 18]
    assert {sum(sample.mask) for sample in samples} == {4}
    assert team.batch.metrics["accuracy"] == pytest.approx(2 / 3)


def test_facts_that_start_keeps_in_self_are_each_episodes_own():
    class Forgetful(Digits):
        def start(self, problem):
            self.question, self.said = problem.prompt, []

        def prompt(self, state, role):
            return "_".join([self.question, *self.said])

        def step(self, state, role, reply):
            self.said.append(reply)
            return Outcome(state, team=int(reply))

    team = Team(Scripted(lambda rollout: rollout.seed % 9), environment=Forgetful, team__turns=1)
    team.collect()  # A run's own checks start its problems first.
    groups = team.collect()
    for first, second in zip(groups[::2], groups[1::2], strict=True):
        assert second.labels["prompt"] == f"{first.problem.prompt}_{max(r.text for r in first.rollouts)}"
    assert team.batch.metrics["accuracy"] is team.batch.transcripts[0]["success"] is None


def test_one_agent_plays_only_the_solo_role():
    groups = Team(Scripted(lambda _: 1), team__method="single").collect()
    assert {sample.policy for sample in credit(groups, DR_GRPO)} == {"low"}


@pytest.mark.parametrize("draws", [Draws.ROLLOUTS, Draws.BOTH])
def test_allocation_at_nodes_finishes_the_first_candidate_and_stays_unbiased(draws):
    pair = partial(Pair, Plan(0.6, 0.1, prefix=0, draws=draws, anchored=True), seed=0)
    team = Team(Scripted(lambda r: r.seed % 2 * 8), pair, Digits, rollout__problems=32, team__turns=1)
    totals, tokens = [], 0
    for _ in range(25):
        groups = team.collect()
        assert all(group.rollouts[0].reward is not None for group in groups)
        tokens += sum(len(rollout.tokens) for group in groups for rollout in group.rollouts)
        high = [sample for sample in credit(groups, RLOO) if sample.policy == "high"]
        totals.append(sum(sample.advantage for sample in high if sample.rollout.text == "888") / len(high))
    # A fair coin between rewards 8/9 apart: E[A · 1(high)] = 8/9 × 1/4.
    mean, error = torch.tensor(totals).mean(), torch.tensor(totals).std() / 5
    assert abs(mean - 2 / 9) < 3 * error < 0.05
    assert tokens / (25 * 32 * 2 * 4 * 4) == pytest.approx(0.6, abs=0.05)


def train(out="run", **settings):
    usual = {"model": "tiny", "data": ROWS, "eval": ROWS, "steps": 4, "team": Digits, "out": out}
    usual |= {"rollout.problems": 3, "rollout.group": 4, "rollout.max_tokens": 4, "optim.lr": 1e-3, "team.turns": 2}
    usual |= {"eval.every": 2}
    return etude.train(**usual | {key.replace("__", "."): value for key, value in settings.items()})


def outcome(run):
    rows = [{key: value for key, value in row.items() if "seconds" not in key} for row in run.metrics]
    files = sorted(run.model.rglob("*.safetensors"))
    weights = {file.parent.name: {k: v.tolist() for k, v in load_file(file).items()} for file in files}
    return rows, weights, (run.path / "transcripts.jsonl").read_text()


@pytest.fixture
def base():
    make_model(vocab_size=len(VOCABULARY), eos_token_id=0).save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    return "base"


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "team__policies": "per-role",
            "curriculum": "curator",
            "curriculum__prior": 0,
            "curriculum__warmup_steps": 1,
            "objective__kl": 0.1,
        },
        {"team__policies": "per-role", "optim__lora_rank": 2, "allocation": "two-level", "allocation__budget": 0.6},
        {"team__policies": "per-role", "team__method": "grpo", "curriculum": "curator", "allocation": "dynamic"},
        {"allocation": "vip", "allocation__budget": 0.75, "curriculum": "pcl", "curriculum__warmup_steps": 1},
    ],
    ids=["shared", "models", "adapters", "plain", "vip"],
)
def test_a_resumed_team_equals_an_unbroken_one(base, settings):
    train(model=base, steps=2, **settings)
    resumed, unbroken = outcome(train(model=base, **settings)), outcome(train("other", model=base, **settings))
    assert resumed == unbroken
    if "team__policies" in settings:
        assert resumed[1]["high"] != resumed[1]["low"]
    assert max(row.get("sampler_gap", 0) for row in resumed[0]) < 1e-4


@pytest.mark.parametrize("rank", [0, 4])
def test_each_role_learns_its_own_job_and_is_exported_on_its_own(base, rank):
    from transformers import AutoModelForCausalLM

    settings = {"team__policies": "per-role", "optim__lora_rank": rank, "team__turns": 1, "rollout__group": 8}
    run = train(model=base, steps=25, optim__lr=2e-2 if rank else 5e-3, **settings)
    for role, digits in {"high": "789", "low": "012"}.items():
        logits = AutoModelForCausalLM.from_pretrained(run.model / role)(
            tiny_tokenizer()("1+1?", return_tensors="pt").input_ids
        ).logits
        assert VOCABULARY[logits[0, -1].argmax()] in digits
    own, swapped = (etude.evaluate(run.path, team={"use": Digits, "swap": swap}, eval=ROWS) for swap in (False, True))
    assert own["reward"] == pytest.approx(run.metrics[-1]["eval_reward"])
    assert own["reward"] - own["accuracy"] > 1 > 0.5 > swapped["reward"] - swapped["accuracy"]


def test_adapters_share_one_base_in_the_learner_and_the_engine(base):
    config = load_config({"model": base, "team.use": "x", "team.policies": "per-role", "optim.lora_rank": 2})
    sources = dict.fromkeys(Digits.roles, ModelSource(base, None, config))
    high, low = Policies(config, sources, TeamWorld(config, Digits()), True).workers.values()
    for (name, own), other in zip(high.policy.model.named_parameters(), low.policy.model.parameters(), strict=True):
        assert (own.data_ptr() == other.data_ptr()) == ("lora" not in name)
    places = [[p.weight.data_ptr() for _, own in worker.engine.fused.layers for p in own] for worker in (high, low)]
    assert places[0] == places[1]


def test_roles_may_have_different_models(base):
    run = train(model=None, team__policies="per-role", team__models=[Path(base), "tiny"], steps=1)
    sizes = [json.loads((run.model / role / "config.json").read_text())["hidden_size"] for role in Digits.roles]
    assert sizes == [32, 64]


def test_the_manuals_environment_trains_and_shows_its_transcript(capfd):
    source = re.search(r"```python\n(.*?)```", (DOCS / "teams.md").read_text(), re.DOTALL)[1]
    assert len(source.splitlines()) <= 40
    Path("review.py").write_text(source)
    run = train(team="review.py:Review", steps=2)
    assert {"role/solver/reward", "role/checker/local", "turns", "eval_accuracy"} <= set(run.metrics[-1])
    shown = command("transcript", "run").stdout
    assert shown.startswith("Step 2")
    assert shown.count("<- chosen") == shown.count("Turn ") == 4
    assert "chosen" in (run.path / "report.html").read_text()


def test_a_warm_start_imitates_the_environments_own_play():
    class Shown(Digits):
        def demonstrate(self, state, role):
            return "9"

    start = {"data": ROWS, "steps": 30, "lr": 3e-3}
    run = train(team=Shown, steps=0, team__policies="per-role", warm_start=start)
    assert run.metrics[0]["eval_accuracy"] == 1
    weights = outcome(run)[1]
    assert weights["high"] == weights["low"]
    with pytest.raises(etude.EtudeError, match="no `demonstrate`"):
        train("other", warm_start=start)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"roles": "ab"}, "roles is 'ab'"),
        ({"roles": ("a", "../b")}, "different names"),
        ({"solo": "nobody"}, "not one of its roles"),
        ({"step": Environment.step}, "needs a method 'step'"),
        ({"prompt": lambda *_: None}, "prompt returned None for the role 'high' on the train data, row 1"),
        ({"step": lambda *_: 1.0}, "a value of type float on .* must return an Outcome"),
        ({"step": lambda *_: Outcome(0, team=float("nan"))}, "finite numbers"),
        ({"start": lambda _, problem: problem.row["level"]}, r"start failed on .*row 1 with KeyError.*test_teams.py"),
    ],
)
def test_a_broken_environment_is_named_before_anything_is_written(changes, message):
    with pytest.raises(etude.EtudeError, match=message):
        train(team=type("Broken", (Digits,), changes))
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"team": "plan-pth"}, "Did you mean 'plan-path'"),
        ({"team": None}, "team.turns needs an environment"),
        ({"reward": "math"}, "reward.use is for one agent"),
        ({"allocation": "pair", "allocation__budget": 0.2}, "at least 0.29"),
        ({"allocation": "pair", "team__method": "grpo"}, "needs team.method=at-grpo"),
        ({"team__policies": "per-role", "team__models": ["tiny"]}, "in order: high, low"),
        ({"team__policies": "per-role", "team__swap": True}, "not for training"),
    ],
)
def test_settings_that_do_not_fit_are_named(settings, message):
    with pytest.raises(etude.EtudeError, match=message):
        train(**settings)
