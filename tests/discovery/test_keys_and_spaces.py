"""Which server and process gets which key, and actions that do not count from 0."""

import json
import os
import runpy
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete, MultiDiscrete

from etude import EtudeError
from etude.config import SearchConfig, load_as
from etude.config.discovery import Proposer
from etude.discovery import GymTask
from etude.discovery.arena import Arena
from etude.discovery.describing import describe_episodes
from etude.discovery.export import interface_file
from etude.discovery.interface import Pay, running
from etude.discovery.opening import task_variables
from etude.discovery.own import own_program
from etude.discovery.policy import Policies, first_weights
from etude.discovery.proposers.command import Command
from etude.discovery.proposers.server import Server
from etude.discovery.proposers.types import Request

VARIABLES = {
    "OPENAI_API_KEY": "FAKE-openai",
    "OPENAI_ORG_ID": "FAKE-org",
    "OPENAI_PROJECT_ID": "FAKE-project",
    "OPENAI_CUSTOM_HEADERS": "X-Gateway: FAKE-gateway",
    "OPENAI_ADMIN_KEY": "FAKE-admin",
    "OTHER_KEY": "OTHER-1234",
}
PROGRAM = """
import jax.numpy as jnp

def get_observation(state):
    return jnp.stack([state.observation.last])

def compute_reward(state, action, next_state):
    return jnp.sum(action)
"""


@pytest.fixture
def keys(monkeypatch):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def servers():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.server.seen = str(self.headers)
            self.send_response(307 if self.server.moved else 200)
            self.send_header("Location", f"{self.server.moved}/chat/completions")
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": "reply"}}]}).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as usual, HTTPServer(("127.0.0.1", 0), Handler) as other:
        for own in (usual, other):
            own.moved, own.url = None, f"http://127.0.0.1:{own.server_port}/v1"
            threading.Thread(target=own.serve_forever, args=[0.01], daemon=True).start()
        yield usual, other
        usual.shutdown()
        other.shutdown()


def test_openais_variables_go_only_to_openais_server(keys, servers, monkeypatch):
    def ask(**settings):
        assert Server(Proposer(model="m", **settings)).propose(Request("1", "prompt", None)).text == "reply"

    usual, other = servers
    monkeypatch.setenv("OPENAI_BASE_URL", usual.url)
    usual.moved = other.url
    with pytest.raises(EtudeError, match=f"status 307: {other.url}"):
        ask()
    assert (usual.seen.count("FAKE"), hasattr(other, "seen")) == (4, False)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer FAKE-gateway\nUser-Agent: FAKE")
    ask(url=other.url)
    assert "FAKE" not in other.seen
    assert "Authorization" not in other.seen
    ask(url=other.url, key_variable="OTHER_KEY")
    assert "Bearer OTHER-1234" in other.seen
    assert "FAKE" not in other.seen


def test_a_command_gets_the_variables_that_are_named_and_a_task_all_but_the_proposers_key(keys):
    command = f"OWN=1 {sys.executable} -c 'import os; print(*os.environ)'"
    seen = Command(Proposer(command=command, variables="OTHER_KEY")).propose(Request("1", "", None)).text.split()
    assert {*VARIABLES, "OWN", "PATH"}.intersection(seen) == {"OTHER_KEY", "OWN", "PATH"}
    config = load_as(SearchConfig, {"proposer.key_variable": "OTHER_KEY"})
    assert os.environ.keys() - task_variables(config).keys() == {"OTHER_KEY", "OPENAI_API_KEY"}


class Echo(gymnasium.Env):
    observation_space = Dict(last=Discrete(9, start=-4), pair=MultiDiscrete([2, 2], start=[5, -5]))

    def __init__(self, actions):
        self.action_space = actions

    def reset(self, seed=None, options=None):
        return {"last": -4, "pair": np.array([5, -5])}, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return {"last": int(np.sum(action)), "pair": np.array([6, -4])}, 0.0, False, False, {}


@pytest.mark.parametrize(
    ("space", "text", "count"),
    [
        (Discrete(3, start=-1), "scalar from -1 to 1", 3),
        (MultiDiscrete([2, 3], start=[1, -3]), "vector from [1, -3] to [2, -1]", 6),
    ],
)
def test_actions_are_the_environments_own_from_training_to_export(space, text, count, isolated):
    arena = Arena(GymTask(env=lambda: Echo(space), description="Echo.", success=lambda _: False, max_steps=9))
    assert text in describe_episodes(arena)
    actions, worlds = arena.actions.taken(np.arange(count)), arena.open(count, 0)
    assert len(np.unique(actions, axis=0)) == count
    first, step = worlds.reset(), worlds.step(actions)
    with running(PROGRAM, Pay.PROGRAM, arena, SearchConfig()) as interface:
        interface.begin(first)
        assert interface.advance(actions, step)[1][:, 0].tolist() == step.after["observation.last"].tolist()
    with running(own_program(arena, arena.probe()).source, Pay.PROGRAM_WITH_OWN, arena, SearchConfig()) as own:
        assert own.begin(first)[0].tolist() == [1, *[0] * 8, 5, -5]

    Path("interface.py").write_text(interface_file(PROGRAM, arena, Pay.PROGRAM))
    np.savez("policy.npz", **Policies([first_weights(1, 4, arena.actions, np.random.default_rng(0))], 1).arrays(0))
    exported = runpy.run_path("interface.py")
    act = exported["load_policy"]()
    assert {str(act([0.0])) for _ in range(200)} == set(map(str, actions))
    with closing(exported["apply_interface"](Echo(space))) as env:
        assert env.step(action := act(env.reset()[0]))[1] == np.sum(action)
