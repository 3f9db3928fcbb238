"""Other libraries' environments and tools, each against its real package."""

import re
import socket
import sys
import threading

import pytest
import uvicorn
from chat_models import TAGS, byte_tokenizer
from played import TOKENIZER, Engine, play
from tiny_models import make_model

import etude
from etude.envs.adapters import adapter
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


def test_reasoning_gym_scores_its_own_questions():
    pytest.importorskip("reasoning_gym")

    def solving(rollout):
        terms = re.search(r"problem: (.*) =", TOKENIZER.decode(rollout.prompt))[1]
        return f"So <answer>{sum(map(int, terms.replace(' ', '').replace('-', '+-').split('+')))}</answer></s>"

    for engine, reward in ((Engine(solving), 1.0), (Engine(), 0.0)):
        groups = play(adapter("reasoning-gym"), "ab", engine=engine, arguments={"task": "chain_sum"})
        assert [group.rewards for group in groups] == [[reward]] * 2


def test_an_openenv_server_gives_each_episode_a_session():
    served = pytest.importorskip("openenv.core.env_server")

    class Say(served.Action):
        message: str

    class Heard(served.Observation):
        text: str

    class Counting(served.Environment):
        SUPPORTS_CONCURRENT_SESSIONS, state = True, served.State()

        def reset(self, seed=None, **_):
            self.said = ""
            return Heard(text=f"seed {seed}")

        def step(self, action, **_):
            self.said += action.message
            return Heard(text=self.said, reward=len(self.said), done=len(self.said) > 2)

    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(served.create_fastapi_app(Counting, Say, Heard, 4), log_config=None))
    (thread := threading.Thread(target=server.run, args=([listener],))).start()
    try:
        arguments = {"url": f"http://127.0.0.1:{listener.getsockname()[1]}", "observation": "text"}
        [group] = play(adapter("openenv"), size=3, arguments=arguments)
    finally:
        server.should_exit = True
        thread.join()
    assert group.rewards == [2 + 4] * 3
    assert len({rollout.opening for rollout in group.rollouts}) == 1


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
            return "Count."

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
