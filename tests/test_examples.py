"""The scripts in examples/, on a few rows of our own and a random model."""

import json
import random
import runpy
import sys
from pathlib import Path

import pyarrow.parquet
import pytest
import vision_models
from chat_models import TAGS, byte_tokenizer
from helpers import ROOT
from tiny_models import make_model

import etude
from etude.images.image import encode

EXAMPLES = ROOT / "examples"
CALLS = [
    {"request": "Is it cold in Turku?", "function": "get_weather", "arguments": {"city": "Turku", "time_range": "now"}},
    {"request": "Is it cold?", "function": "get_weather", "arguments": {}},
]
SUMS = [{"question": "Two bags hold 600 nuts each. How many nuts?", "answer": "1200", "expression": "2 * 600"}]
FILES = {"snips_train": CALLS, "snips_test": CALLS, "mawps_train": SUMS, "mawps_test": SUMS, "svamp": SUMS}
FILES["gsm8k_train"] = [{"question": "Twice 600?", "answer": "2 * 600 = 1200\n#### 1,200"}]


@pytest.fixture(autouse=True)
def data(scratch):
    for name, rows in FILES.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\r\n" for row in rows), encoding="utf-8-sig")


def script(name, *words, file="train.py"):
    sys.argv, usual = ["train.py", *words], sys.argv
    try:
        return runpy.run_path(str(EXAMPLES / name / file), run_name="__main__" if words else None)
    finally:
        sys.argv = usual
        sys.modules.pop("train", None)  # Each example has a script of that name.


def test_a_call_earns_part_for_its_name_and_the_rest_for_being_exact():
    example = script("function_calls")
    [row] = example["problems"](Path("snips_train.jsonl"))
    replies = [' get_weather(city="Turku")\n', 'get_weather(city="Oslo")', "get_weather_now()", ""]
    assert [example["call_reward"](reply, **row) for reply in replies] == [1, 0.3, 0, 0]


def test_an_expression_earns_1_for_its_value_and_is_never_run():
    example = script("word_problems")
    rows = example["settings"](Path(), wide=True)["data"]
    assert [row["answer"] for row in rows] == [1200, 1200]
    replies = ["(700 - 100) * 2", "2400 / 2", "600 + 2", "1 / 0", "int('1200')", "9 ** 9 ** 9", "2 * 600 = 1200", "3in"]
    assert [example["expression_reward"](reply, **rows[0]) for reply in replies] == [1, 1, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ("She has 700 - 100 left. So the answer is (700 - 100) * 2.", 1),
        ("So 2 * 600 = 1200 in all", 1),
        ("2 * 600, or else 2 + 600", 0),
        ("It is 1200", 0),
        ("", 0),
    ],
)
def test_an_explained_reply_is_judged_by_its_last_expression(reply, reward):
    task = script("word_problems")["settings"](Path(), explain=True)
    assert task["reward"](reply, **task["data"][0]) == reward


@pytest.fixture
def small():
    tokenizer = byte_tokenizer(TAGS)
    tokenizer.save_pretrained("small")
    make_model(vocab_size=len(tokenizer), max_position_embeddings=2048).save_pretrained("small")


@pytest.mark.parametrize(
    ("name", "flags"),
    [("function_calls", []), ("function_calls", ["--imitate"]), ("word_problems", ["--wide", "--svamp", "--imitate"])],
)
def test_the_command_trains_with_no_rate_or_method_named(name, flags, small, monkeypatch):
    train = etude.train

    def shrunk(**settings):
        assert not {"curriculum", "objective", "lr"} & {*settings, *settings.get("optim", {})}
        warm = {"warm_start.steps": 1, "warm_start.batch": 1} if "warm_start" in settings else {}
        return train(**settings | {"model": "small", "rollout": {"problems": 2, "max_tokens": 3}} | warm)

    monkeypatch.setattr(etude, "train", shrunk)
    script(name, ".", "--steps", "1", "--out", "run", *flags)
    assert "eval_accuracy" in json.loads(Path("run/metrics.jsonl").read_text().splitlines()[1])


@pytest.mark.parametrize(("name", "file"), [("function_calls", "snips_test"), ("word_problems", "mawps_test")])
def test_a_missing_file_or_a_bad_row_is_named(name, file):
    with pytest.raises(SystemExit, match=r"nowhere.*_train\.jsonl"):
        script(name, "nowhere")
    Path(f"{file}.jsonl").write_text('{"text": "hello"}')
    with pytest.raises(SystemExit, match=rf"{file}\.jsonl, line 1"):
        script(name, ".")


@pytest.mark.parametrize(
    ("answer", "start", "pay", "ending", "success"),
    [
        (80, "4 + 6 is 10", 1, "* 8", True),
        (80, "4+6", 1, "+ 8", False),
        (10, "4 + 6", 1, "Done", True),
        (80, "4 * 8", 0, "+ 6", False),
        (40, "4 + 6", 0, "Done", False),  # Only a second use of the 4 would reach it.
        (80, "4 / 0", 0, "* 80", False),
    ],
)
def test_a_starter_is_paid_if_one_more_operation_can_reach_the_answer(answer, start, pay, ending, success, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "word_problems")
    team = script("word_problems", file="team.py")
    relay, state = team["Relay"](), team["Working"]("Each of 8 boxes has 4 hats and 6 caps. How many?", answer)
    first = relay.step(state, "starter", start)
    assert (first.team, first.local, first.done) == (pay, 0 if "is" in start else 0.2, False)
    assert str(answer) not in relay.prompt(first.state, "finisher")[-1]["content"]
    assert relay.step(first.state, "finisher", ending).success == success


def test_the_finisher_continues_the_starters_conversation_and_one_agent_has_the_same_examples(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "word_problems")
    team = script("word_problems", file="team.py")
    relay, state = team["Relay"](), team["Working"]("Each of 8 boxes has 4 hats and 6 caps. How many?", 80)
    first = relay.prompt(state, "starter")
    second = relay.prompt(relay.step(state, "starter", "4+6").state, "finisher")
    assert second == [*first, {"role": "assistant", "content": "4 + 6"}, {"role": "user", "content": "Unused: 8"}]
    alone = team["alone"](state.question)
    assert alone[1::2] == [turn for turn in first[1::2] if not turn["content"].startswith("Unused")]
    assert [turn["content"] for turn in alone[2::2]][::5] == ["12 + 5", "(20 - 2) / 6"]


@pytest.mark.parametrize("method", ["at-grpo", "grpo", "single"])
def test_the_team_and_its_controls_train(method, small, monkeypatch):
    train, few = etude.train, {"model": "small", "rollout": {"problems": 2, "max_tokens": 3}}
    monkeypatch.setattr(etude, "train", lambda **settings: train(**settings | few))
    monkeypatch.syspath_prepend(EXAMPLES / "word_problems")
    script("word_problems", ".", "--method", method, "--steps", "1", "--out", "run", file="team.py")
    last = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[1])
    assert ("role/starter/reward" in last) == (method != "single")


def test_halving_wins_every_game_and_blind_guesses_do_not_follow_the_hints():
    game_class = script("guess_the_number")["Game"]

    def last_info(seed, guess):
        game = game_class()
        game.reset(seed)
        for turn in range(4):
            *_, is_over, _, info = game.step(f"[{guess(game, turn)}]")
            if is_over:
                return info
        pytest.fail("The game allows a fifth guess.")

    halving = [last_info(seed, lambda game, _: (game.low + game.high) // 2) for seed in range(30)]
    assert all(info["success"] and info["well_formed"] == info.get("follows_hints", 1) == 1 for info in halving)
    blind = [last_info(seed, lambda _, turn: (5, 9, 1, 7)[turn]) for seed in range(30)]
    assert {info["follows_hints"] < 1 for info in blind if not info["success"]} == {True}


def test_the_game_is_the_same_as_an_environment_and_as_an_agent(small, monkeypatch):
    train, shown = etude.train, []
    few = {"model": "small", "rollout": {"problems": 1, "group": 2, "max_tokens": 3}, "eval.problems": 2}
    monkeypatch.setattr(etude, "train", lambda **settings: train(**settings | few))
    monkeypatch.syspath_prepend(EXAMPLES / "guess_the_number")
    for file in ("train.py", "agent.py"):
        script("guess_the_number", "--steps", "1", "--out", f"run-{file}", file=file)
        assert json.loads(Path(f"run-{file}/metrics.jsonl").read_text().splitlines()[1])["reward/well_formed"] == 0
        sample = json.loads(Path(f"run-{file}/samples.jsonl").read_text().splitlines()[0])
        shown.append([message["content"] for message in sample["messages"] if message["role"] == "user"])
    assert shown[0] == shown[1] != []


def scenes_file(name, scenes):
    cells = [{"bytes": encode(vision_models.picture(len(name) + 20 * n)), "path": "a.png"} for n in range(len(scenes))]
    pyarrow.parquet.write_table(pyarrow.table({"image": cells, "objects": scenes}), name)


def test_a_scenes_questions_have_exact_answers_and_a_reply_is_read_leniently():
    example = script("scenes")
    asked = example["questions"](["blue circle", "blue square", "black square", "yellow square"], random.Random(0))
    assert [answer for _, answer in asked["colour"]] == ["blue"]  # Two colours tie for the fewest.
    assert [answer for _, answer in asked["number"]] == ["1", "2", "1"]
    assert [answer for _, answer in asked["shape"]] == ["yes", "no"]
    replies = [" 2.", "There are two blue objects.", "12", "1 or 2", "Some."]
    assert [example["first_answer"](reply, "2", "number") for reply in replies] == [1, 1, 0, 0, 0]


def test_the_scenes_train_on_the_defaults(monkeypatch):
    with pytest.raises(SystemExit, match=r"nlvr_test\.parquet"):
        script("scenes", ".")
    scenes_file("nlvr_train.parquet", [["blue circle", "blue square"], ["black square"]])
    scenes_file("nlvr_test.parquet", [["yellow triangle"]])
    train, model = etude.train, vision_models.save("SmolVLM", "small")
    monkeypatch.setattr(etude, "train", lambda **settings: train(**settings | {"model": model}))
    script("scenes", ".", "--steps", "1", "--out", "run")
    assert "eval/number/accuracy" in json.loads(Path("run/metrics.jsonl").read_text().splitlines()[1])
