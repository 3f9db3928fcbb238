"""TextArena's games against the real package, and environments in TRL's style."""

import re
import sys
from contextlib import closing

import pytest
from chat_models import TAGS, byte_tokenizer
from played import TOKENIZER, Engine, play
from tiny_models import make_model

import etude
from etude.envs.opening import adapter
from etude.jobs.inputs import read_inputs
from etude.trl import GRPOConfig, GRPOTrainer


def bisecting(rollout):
    low, high = 1, 20
    for guess, hint in re.findall(
        r"\[(\d+)\]</s>\n<s>user\nThe target number is (\w+)", TOKENIZER.decode(rollout.prompt)
    ):
        low, high = (int(guess) + 1, high) if hint == "higher" else (low, int(guess) - 1)
    return f"[{(low + high) // 2}]</s>"


def test_a_textarena_game_is_won_by_playing_it_and_a_group_shares_its_secret():
    pytest.importorskip("textarena")
    usual = {"prompts": "abcd", "size": 2, "turns": 5, "arguments": {"game": "GuessTheNumber-v0"}}
    groups = play(adapter("textarena"), engine=Engine(bisecting), **usual)
    assert all(rollout.correct for group in groups for rollout in group.rollouts)
    assert all(group.rollouts[0].text == group.rollouts[1].text for group in groups)
    assert len({group.rollouts[0].text for group in groups}) > 1
    assert not any(rollout.correct for group in play(adapter("textarena"), **usual) for rollout in group.rollouts)


def test_a_textarena_move_is_read_as_the_library_reads_it_and_not_from_a_thought():
    pytest.importorskip("textarena")
    (game := adapter("textarena")("GuessTheNumber-v0")).reset(0)
    assert "target number is higher" in game.step("1")[0]
    assert "target number is lower" in game.step("<think>Not [2].</think>[20]")[0]


def test_a_textarena_game_pays_for_progress_when_the_runs_turns_are_up():
    pytest.importorskip("textarena")
    settings = {"environment.use": "textarena", "environment.args.game": "GuessTheNumber-v0", "environment.turns": 2}
    with closing(read_inputs(settings).world) as world:
        [group] = play(world.spec(), engine=Engine(bisecting))
    assert 0 < group.rewards[0] < 1


def test_a_textarena_game_that_mixes_up_its_arguments_is_still_played():
    pytest.importorskip("textarena")
    [group] = play(adapter("textarena"), arguments={"game": "Cryptarithm-v0"})
    assert (group.rewards, group.rollouts[0].details) == ([0.0], {"invalid": 1.0})


@pytest.mark.parametrize(("points", "success"), [(3, False), (52, True)])
def test_a_game_of_points_is_a_success_only_with_the_winning_score(points, success, monkeypatch):
    pytest.importorskip("textarena")
    monkeypatch.setattr("etude.envs.adapters.textarena.WINNING_POINTS", {"Set": 52})
    (game := adapter("textarena")("Set-v0")).reset(0)
    game._game.state.game_state.update(score=points, num_turns=19)
    _, reward, done, _, info = game.step("[1, 2, 3]")
    assert (reward >= points, done, info["success"]) == (True, True, success)


def test_a_game_that_has_no_win_reports_no_success():
    pytest.importorskip("textarena")
    [group] = play(
        adapter("textarena"), engine=Engine(lambda _: "[1, 2, 3]</s>"), turns=30, arguments={"game": "Set-v0"}
    )
    assert (len(group.rollouts[0].inserted), group.rollouts[0].success) == (19, None)


def test_a_missing_package_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "etude.envs.adapters.openenv", None)
    with pytest.raises(etude.EtudeError, match=r"pip install 'etude-rl\[openenv\]'"):
        etude.train(model="tiny", environment="openenv")


def test_trls_environment_factory(monkeypatch):
    made, seen = [], []

    class Counter:
        def __init__(self):
            made.append(self)

        def reset(self, **row):
            self.count = 0
            return [{"type": "text", "text": "Count."}]

        def increment(self, by: int) -> int:
            """Add to the count.

            Args:
                by: How much.
            """
            self.count += by
            return self.count

        def get_reward(self):
            return self.count

    def watching(prompts, completions, environments, **_):
        seen.extend(zip(prompts, completions, environments, strict=True))
        return [0.5] * len(prompts)

    def reply(rollout):
        call = f'<tool_call>{{"name": "increment", "arguments": {{"by": {rollout.seed % 5}}}}}</tool_call>'
        return "Done</s>" if "<s>tool" in TOKENIZER.decode(rollout.prompt) else f"{call}</s>"

    monkeypatch.setattr("etude.engines.local.LocalEngine.generate", lambda _, *a, **k: Engine(reply).generate(*a, **k))
    args = GRPOConfig("out", max_steps=2, per_device_train_batch_size=4, num_generations=4, logging_steps=1)
    model = make_model(vocab_size=300, max_position_embeddings=1024)
    trainer = GRPOTrainer(model, watching, args, processing_class=byte_tokenizer(TAGS), environment_factory=Counter)
    trainer.train()
    assert len(made) == len({environment for _, _, environment in seen}) == 4
    for prompt, completion, environment in seen[-4:]:
        assert (prompt[-1]["content"], completion[1]["content"]) == ("Count.", str(environment.count))
    assert trainer.state.log_history[1]["reward"] == 0.5 + sum(environment.count for environment in made) / 4


def test_each_row_is_played_in_the_environment_that_it_names_with_that_ones_tools(monkeypatch):
    class Door:
        def reset(self, level):
            self.is_open = False
            return f"Level {level}"

        def push(self) -> str:
            """Push it."""
            self.is_open = True
            return "It opens."

        def get_reward(self):
            return 2.0 * self.is_open

    class Lamp:
        def reset(self, level):
            return "Dark"

        def light(self) -> str:
            """Light it."""
            return "It shines."

    def reply(rollout):
        prompt = TOKENIZER.decode(rollout.prompt)
        offered.add(("Level" in prompt, "Push it" in prompt, "Light it" in prompt))
        return "Done</s>" if "<s>tool" in prompt else '<tool_call>{"name": "push", "arguments": {}}</tool_call></s>'

    def watching(environment, completions, completion_ids, **_):
        for name, completion, ids in zip(environment, completions, completion_ids, strict=True):
            results[name] = completion[1]["content"]
            assert results[name] in TOKENIZER.decode(ids)
        return [0.0] * len(environment)

    def train(*names):
        args = GRPOConfig("out", max_steps=1, per_device_train_batch_size=4, num_generations=2, logging_steps=1)
        model, rows = (
            make_model(vocab_size=300, max_position_embeddings=1024),
            [{"environment": n, "level": 1} for n in names],
        )
        factories = {"door": Door, "lamp": lambda: Lamp()}
        trainer = GRPOTrainer(model, watching, args, rows, None, byte_tokenizer(TAGS), environment_factory=factories)
        trainer.train()
        return trainer.state.log_history[0]

    offered, results, engine = set(), {}, Engine(reply)
    monkeypatch.setattr("etude.engines.local.LocalEngine.generate", lambda _, *a, **k: engine.generate(*a, **k))
    logged = train("door", "lamp")
    assert offered == {(True, True, False), (False, False, True)}
    assert (results["door"], "no tool 'push'" in results["lamp"], engine.batches) == ("It opens.", True, [4, 4])
    assert (logged["rewards/Door/mean"], logged["reward"]) == (2, 1)
    with pytest.raises(etude.EtudeError, match="is 'window', and must name one of the environments: 'door', 'lamp'"):
        train("door", "window")


def test_a_solved_fifteen_puzzle_is_paid():
    pytest.importorskip("textarena")
    (game := adapter("textarena")("FifteenPuzzle-v0")).reset(0)
    game._game.board[:] = [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12], [13, 14, 15, None]]
    assert game.step("stay")[1:3] == (1, True)
