"""The curricula as wholes: what they learn to draw, and how they behave in real runs."""

import json
import random
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from helpers import etude as command
from helpers import make_curriculum
from small_runs import lay_out, outcome
from transformers import BertConfig, BertModel

import etude
from etude import EtudeError
from etude.algorithms.curricula import networks
from etude.config import load_config
from etude.config.methods import METHODS
from etude.jobs.inspection import score_rows
from etude.models.tiny import VOCABULARY, tiny_tokenizer
from etude.runs.choices import Choices
from etude.types import Group, Problem, Rollout, Update

CHANCES = {"+": 1.0, "-": 0.5, "*": 0.0}
WHOLE = {"network": "whole", "model": "tiny", "lr": 1e-3}


def signed_bank(rng, size=300):
    """The sign says how often a problem is solved. Lengths say nothing."""
    signs = rng.choices(list(CHANCES), k=size)
    prompts = [sign.join(rng.choices("0123456789", k=rng.randint(3, 6))) for sign in signs]
    return [Problem(prompt, None, {"level": sign}, "") for prompt, sign in zip(prompts, signs, strict=True)]


@pytest.mark.parametrize(
    "settings",
    [
        {"use": "guided"},
        {"use": "guided", **WHOLE},
        {"use": "curator"},
        {"use": "curator", "payoff": "advantage"},
        {"use": "curator", "update": "regression"},
        {"use": "curator", "model": "tiny"},
        {"use": "curator", **WHOLE},
        {"use": "pcl"},
        {"use": "pcl", **WHOLE},
        {"use": "sec"},
    ],
    ids=str,
)
def test_it_learns_to_draw_the_problems_that_teach(settings):
    rng = random.Random(0)
    config = load_config({f"curriculum.{key}": value for key, value in settings.items()} | {"rollout.problems": 8})
    curriculum, drawn = make_curriculum(config, signed_bank(rng)), []
    update = Update({}, lambda rollouts: [0.01 * (rollout.reward - 0.5) for rollout in rollouts])
    for _ in range(40):
        problems = curriculum.draw(8)
        drawn += [problem.row["level"] for problem in problems]
        rewards = [[float(rng.random() < CHANCES[problem.row["level"]]) for _ in range(6)] for problem in problems]
        rollouts = [[Rollout([0], 0, [1], finish="stop", reward=reward) for reward in own] for own in rewards]
        curriculum.observe(list(map(Group, problems, rollouts)), update)
    assert Counter(drawn[-80:])["-"] > 55


def test_shortest_first_widens_to_the_whole_bank():
    bank = [Problem("1" * length, None, {}, "") for length in range(1, 41)]
    config = load_config({"curriculum.use": "shortest", "rollout.problems": 5, "steps": 10})
    curriculum, longest = make_curriculum(config, bank), []
    for _ in range(11):
        longest.append(max(len(problem.prompt) for _ in range(30) for problem in curriculum.draw(5)))
        curriculum.observe([], None)
    assert longest[::2] == [5, 12, 19, 26, 33, 40]


def test_embeddings_are_made_once_and_only_so_many_are_kept(monkeypatch):
    monkeypatch.setattr(networks, "CACHED", 3)
    embedded = []
    head = networks.EmbeddingHead(lambda texts: embedded.extend(texts) or networks.hashed_counts(texts), 0.1, seed=0)
    head.train(["a", "b", "a"], [torch.sum])
    for texts in (["b", "c"], ["d", "b"], ["a", "d"]):
        head.scores(texts)
    assert embedded == ["a", "b", "c", "d", "a"]


def test_a_whole_models_gradient_does_not_depend_on_its_batches(monkeypatch):
    texts, results = ["1+2", "3*4*5*6", "", "7-8-9"], []
    for tokens in (1, 1000):
        monkeypatch.setitem(networks.BATCH_TOKENS, "cpu", tokens)
        config = load_config(
            {"curriculum.use": "curator", "device": "cpu"} | {f"curriculum.{k}": v for k, v in WHOLE.items()}
        )
        network = make_curriculum(config, []).network
        first = network.state()["model/weight/model.embed_tokens.weight"].clone()
        network.train(texts, [lambda scores: -scores.log_softmax(0)[1]] * 3)
        assert not torch.equal(first, network.state()["model/weight/model.embed_tokens.weight"])
        results.append(network.scores(texts))
    assert results[0].argmax() == 1
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("curriculum", "others"),
    [
        ({"use": "guided", "candidates": 6}, {"reward": "distributed_runs:first_only"}),
        ({"use": "curator", "candidates": 6}, {"reward": "distributed_runs:first_only"}),
        ({"use": "curator", "prior": 0}, {}),
        ({"use": "curator", "prior": 0, "dormant_steps": 2}, {"allocation": "two-level", "objective": "dr-grpo"}),
        ({"use": "curator", "prior": 0, "model": "encoder"}, {"allocation": "dynamic", "objective": "gspo"}),
        (
            {"use": "curator", "prior": 0, **WHOLE},
            {"allocation": "pair", "objective": {"use": "dapo", "mask_truncated": True}},
        ),
        (
            {"use": "curator", "prior": 0, "update": "regression"},
            {"allocation": "vip", "optim": {"minibatches": 2, "lora_rank": 2}},
        ),
        ({"use": "pcl"}, {"objective": "grpo"}),
        ({"use": "sec", "column": "answer"}, {}),
        ({"use": "shortest", "ramp_steps": 4}, {}),
    ],
    ids=str,
)
def test_an_extended_run_equals_an_unbroken_one(curriculum, others):
    BertModel(
        BertConfig(vocab_size=len(VOCABULARY), hidden_size=24, num_hidden_layers=1, intermediate_size=8)
    ).save_pretrained("encoder")
    tiny_tokenizer().save_pretrained("encoder")
    waits = {"warmup_steps": 1} if "warmup_steps" in METHODS["curriculum"].BUILT_IN[curriculum["use"]] else {}
    job, settings = lay_out(), {"curriculum": curriculum | waits, "eval": {"every": 1}} | others
    etude.train(job, out="whole", **settings)
    for steps in (0, 1, 4, 6):
        etude.train(job, steps=steps, **settings)
    assert outcome("run") == outcome("whole")
    assert Path("run/choices.jsonl").read_text() == Path("whole/choices.jsonl").read_text()


def test_what_the_curator_learned_can_be_seen():
    def varies_on_minus(completion, prompt, **_):
        return random.random() * ("-" in prompt)

    rows = [{"prompt": p.prompt, "info": {"sign": f"<b>{p.row['level']}"}} for p in signed_bank(random.Random(0))]
    curriculum = {"use": "curator", "payoff": "advantage", "column": "info.sign"}
    etude.train(lay_out(), data=rows, reward=varies_on_minus, steps=30, curriculum=curriculum, eval={"every": 0})
    shown = json.loads(command("choices", "run", "--by", "info.sign", "--json").stdout)
    assert shown["steps"][:2] == ["1-3", "4-6"]
    assert sum(shown["shares"]["<b>-"][-3:]) / 3 > 0.6
    assert "Did you mean 'info.sign'" in command("choices", "run", "--by", "info.sing").stderr
    assert json.loads(command("choices", "run", "--json").stdout)["column"] == "prompt_length"
    page = Path("run/report.html").read_text()
    assert "Problems drawn, by info.sign" in page
    assert r"\u003cb\u003e-" not in page

    Path("new.csv").write_text("question\n1+2+3+4\n1-2-3-4\n1*2*3*4\n")
    plus, minus, times = map(json.loads, command("score", "run", "new.csv").stdout.splitlines())
    assert minus["weight"] > 1 > max(plus["weight"], times["weight"])
    assert abs(minus["success"] - 0.5) < min(abs(plus["success"] - 0.5), abs(times["success"] - 0.5))
    assert minus["place"] == "new.csv, line 3"


def test_columns_of_any_kind_make_a_timeline():
    columns = [
        {"n": n, "id": f"p{n % 40}", "mixed": [1, "a", True][n % 3]} | ({"rare": 1} if n < 5 else {})
        for n in range(100)
    ]
    choices = Choices([{"step": 1 + n // 10, "columns": own} for n, own in enumerate(columns)], steps=9, periods=2)
    assert choices.timeline("n").periods == ["1-5", "6-9"]
    assert choices.timeline("n").values[:2] == ["0 to 7", "8 to 15"]
    assert choices.timeline("id").values[-1] == "(others)"
    assert choices.timeline("mixed").values == ["1", "a", "True"]
    assert choices.timeline("rare").shares == [[0.1, 0], [0.9, 1]]


@pytest.mark.parametrize(
    ("curriculum", "message"),
    [
        ({"use": "sec"}, "sums.jsonl, line 1 has no number or short text in 'level'"),
        ({"use": "curator", "network": "whole"}, "Name one in curriculum.model"),
        ({"use": "curator", "candidates": 2}, "fewer than rollout.problems"),
        ({"use": "pcl", "model": "no/such-model"}, "Cannot find the curriculum.model"),
    ],
)
def test_bad_settings_are_named_before_a_run_begins(curriculum, message):
    with pytest.raises(EtudeError, match=re.escape(message)):
        etude.train(lay_out(), curriculum=curriculum)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("curriculum", "message"),
    [
        ({"dormant_steps": 2}, "The first 7 steps are drawn uniformly"),
        ({"use": "shortest", "candidates": 3}, "nothing to choose"),
    ],
)
def test_a_curriculum_that_would_do_nothing_is_pointed_out(curriculum, message, capsys):
    etude.train(lay_out(), steps=1, curriculum=curriculum)
    assert message in capsys.readouterr().err


def test_only_a_curator_scores():
    etude.train(lay_out(), steps=1, curriculum="uniform")
    with pytest.raises(EtudeError, match="has no curator"):
        list(score_rows(Path("run"), {"data.train": "sums.jsonl"}))
