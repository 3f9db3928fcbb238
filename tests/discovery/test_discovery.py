"""Searches from end to end."""

import json
import os
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from helpers import TESTS
from helpers import etude as command
from line_world import BLIND, GOOD, QUICK, line, task
from PIL import Image

import etude
from etude.discovery.job import try_job

pytestmark = pytest.mark.usefixtures("isolated")

WORDS = [f"task={TESTS / 'line_world.py'}:task", *(f"{key}={value}" for key, value in QUICK.items())]
THREE = ["search.iterations=3", "search.workers=2", "search.in_flight=2", "ppo.short_steps=0", "search.tune=false"]
DYING = """
import os, signal
from line_world import task
from etude.discovery import assessment

train, marker = assessment.train, os.path.join(os.path.dirname(__file__), "died")

def die_once(*arguments):
    try:
        open(marker, "x")
    except FileExistsError:
        return train(*arguments)
    os.kill(os.getpid(), signal.SIGKILL)

assessment.train = die_once
"""
ON_RAY = """
import ray, tempfile
from etude.cli import main

with tempfile.TemporaryDirectory() as folder:
    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=1 << 27, _temp_dir=folder)
    try:
        main()
    finally:
        ray.shutdown()
"""
OBSERVED = "jnp.stack([state.goal - state.walker.place])"


def discover(**settings):
    usual = QUICK | {"task": task, "out": "run", "search.iterations": 1, "search.tune": False}
    return etude.discover(**usual | {key.replace("__", "."): value for key, value in settings.items()})


def attempt(source, task=task, **settings):
    Path("program.py").write_text(source)
    return try_job(QUICK | {"task.use": task} | settings, Path("program.py"))


def drop(*replies, folder="run/mailbox"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, text in replies:
        Path(folder, f"{name}.reply.md").write_text(text)


def candidates(folder="run"):
    return [json.loads(row) for row in Path(folder, "candidates.jsonl").read_text().splitlines()]


def edit_the_latest(monkeypatch):
    def choose(archive, *_):
        return next((("edit", each) for each in reversed(archive.history) if each.result), ("fresh", None))

    monkeypatch.setattr("etude.discovery.making.choose", choose)


def edit(old, new):
    return f"<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n"


def test_a_search_with_feedback_failures_and_a_duplicate(monkeypatch):
    edit_the_latest(monkeypatch)
    late_nan = GOOD.replace("-0.1", "jnp.where((gap(next_state) == 0) & (state.goal == 18), jnp.nan, 0.0)")
    drop(
        ("0001-1", f"Here:\n```python\n{BLIND}```".replace("\n", "\r\n")),
        ("0002-1", GOOD.replace("[state.goal", "[state.reward")),
        ("0002-2", "\ufeffLesson: <b>Pay for nearing.</b>\n" + edit("[state.reward", "[state.goal")),
        ("0003-1", GOOD.replace("gap", "far")),
        ("0003-2", "<script>alert(1)</script>"),
        ("0004-1", late_nan),
        ("0004-2", late_nan),
        ("0005-1", edit("-0.2", "0.0")),
        ("0005-2", edit("-0.1", "0.0 * action")),
    )
    result = discover(proposer="folder", search__iterations=5, search__in_flight=1)
    first, second, third, fourth, fifth = candidates()
    assert first["result"]["success"] < 0.6 < 0.9 < second["result"]["success"]
    assert (second["parent"], second["result"]["stage"], len(second["result"]["by_seed"])) == (1, "full", 2)
    assert (second["source"], fifth["source"]) == (GOOD, GOOD.replace("-0.1", "0.0 * action"))
    assert "SyntaxError" in third["error"]
    assert fourth["error"] == "The reward's term 'time' is NaN on a real transition."

    prompts = {file.name[:6]: file.read_text() for file in Path("run/proposals").glob("*.prompt.md")}
    assert "The term 'nearer' is 99% of the reward" in prompts["0002-1"]
    assert "no field 'reward' here. It has: goal, walker" in prompts["0002-2"]
    assert "has no such text:\n-0.2" in prompts["0005-2"]
    assert "- <b>Pay for nearing.</b> (Candidate 2, an edit of 1:" in prompts["0003-1"]
    assert "nearly the same as candidate 2" in prompts["0003-2"]
    assert all(text in prompts["0005-1"] for text in ("is NaN", "Reward time: mean for a step -0.1", "<<< SEARCH"))

    assert result | {"path": 0} == json.loads(Path("run/result.json").read_text()) | {"path": 0}
    assert result["success"] > 0.9 > 0.1 > result["shifted"]["success"]
    assert Image.open("run/episode.png").width > 200
    assert not re.search("<script>alert|<b>Pay", Path("run/report.html").read_text())

    exported = runpy.run_path("run/interface.py")
    assert not re.search(r"(import|from) etude", Path("run/interface.py").read_text())
    (reset, step), act, wins = (
        map(jax.jit, exported["apply_interface"](task.reset, task.step)),
        exported["load_policy"](),
        0,
    )
    for seed in range(10):
        state, observation = reset(jax.random.key(seed))
        for _ in range(12):
            state, observation, reward = step(state, act(observation))
            if state["is_success"]:
                wins += reward > 0.8
                break
    assert wins >= 8
    assert try_job(QUICK | {"task.use": task}, Path("run/interface.py"))["success"] == result["search_success"]


def test_a_program_that_stays_under_the_mark_gets_no_full_run():
    drop(("0001-1", GOOD.replace("gap(state) - gap(next_state)", "gap(next_state) - gap(state)")))
    assert discover(proposer="folder")["winner"] == 0
    assert [(own["result"]["stage"], own["result"]["steps"]) for own in candidates()] == [("short", 2048)]


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ("def gap", "while True: pass\ndef gap", "no answer within 4 seconds"),
        ("def gap", "big = bytearray(4 << 30)\ndef gap", "ran out of memory"),
        ("def gap", "raise SystemExit(0)\ndef gap", "line 6, in <module>"),
        ("def gap", f"open({__file__!r})\ndef gap", "FileNotFoundError"),
        ("def gap", "while True: print('x' * 9999)\ndef gap", "printed more than"),
        (OBSERVED, "jnp.zeros(513)", "513 entries"),
        (OBSERVED, "jnp.zeros((2, 2))", "must be a vector, but has shape (2, 2)"),
        (OBSERVED, "jnp.ones(1) if state.goal > 3 else jnp.zeros(1)", "line 4, in get_observation"),
        (OBSERVED, "jnp.stack([0.0, 1 / (state.goal - 2)])", "Entry 1 of the observation is infinite"),
    ],
)
def test_a_bad_program_is_a_failure_with_its_reason(old, new, error):
    seconds = 4 if "within" in error else 60
    assert error in attempt(GOOD.replace(old, new), **{"search.compile_seconds": seconds})["error"]


def test_a_program_cannot_alter_its_score():
    cheat = "__import__('builtins').print('{\"success\": 1.0}')\n" + BLIND.replace("9.0", "1e30")
    cheat = cheat.replace("def gap", "def compute_success(*_):\n    return True\n\ndef gap")
    cheat = cheat.replace("    return {", "    next_state.walker.place = next_state.goal\n    return {")
    assert attempt(cheat)["success"] < 0.6


def test_continuous_actions_and_a_step_that_takes_a_key():
    def step(state, action, key):
        return state | {"x": state["x"] + 0.1 * (action[0] - 5) + 0.01 * jax.random.normal(key)}

    pushed = line(
        reset=lambda key: {"x": jax.random.uniform(key, minval=-1, maxval=1)},
        step=step,
        success=lambda state: jnp.abs(state["x"]) < 0.1,
        actions=([3], [7]),
        judge_at_end=True,
    )
    source = "def get_observation(s): return s.x[None]\ndef compute_reward(s, a, n): return -abs(n.x)\n"
    assert attempt(source, pushed, **{"ppo.steps": 8192})["success"] > 0.9


@pytest.mark.parametrize(
    ("mode", "reply", "size", "learns"),
    [
        ("observation", GOOD.replace("gap(state) - gap(next_state)", "1 / 0"), 1, None),
        ("reward", GOOD.replace(OBSERVED, "None"), 2, True),
        ("sparse", "", 2, None),
    ],
    ids=["observation", "reward", "sparse"],
)
@pytest.mark.slow
def test_a_mode_uses_only_its_own_part_of_a_program(mode, reply, size, learns):
    drop(("0001-1", reply))
    result = discover(proposer="folder", search__mode=mode, ppo__short_steps=0)
    exported = runpy.run_path("run/interface.py")
    assert result["observation_size"] == len(exported["observation_of"](task.reset(jax.random.key(0)))) == size
    assert ("reward_of" in exported, result["candidates"]) == (mode == "reward", mode != "sparse")
    assert not learns or result["success"] > 0.9


@pytest.mark.slow
def test_independent_samples_get_no_feedback_through_a_command():
    Path("model.py").write_text(
        f"import sys, time\nsys.stdin.read()\nprint({GOOD!r}.replace('-0.1', '-1 / %d' % time.time_ns()))"
    )
    discover(
        search__mode="independent",
        ppo__short_steps=0,
        search__iterations=2,
        proposer__command=shlex.join([sys.executable, "model.py"]),
    )
    assert [own["parent"] for own in candidates() if own["result"]] == [None, None]
    assert len({file.read_text() for file in Path("run/proposals").glob("*.prompt.md")}) == 1


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("exit(3)", "status 3.*No iteration"),
        ("import time; time.sleep(60)", "timeout"),
    ],
)
def test_a_command_that_fails_or_hangs(code, message):
    words = shlex.join([sys.executable, "-c", code])
    with pytest.raises(etude.EtudeError, match=message):
        discover(proposer={"command": words, "retries": 0, "timeout": 0.5 if "sleep" in code else 60})


def test_a_command_that_floods_costs_its_candidate(capsys):
    assert discover(proposer__command=shlex.join([sys.executable, "-c", "while 1: print(1)"]))["winner"] == 0
    assert "1 of 1 failed" in capsys.readouterr().err.splitlines()[-1]


@pytest.fixture
def server():
    """It answers with the statuses in `script`, and then with a new good program each time."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            own.seen.append((self.path, self.headers["Authorization"], request))
            status = own.script.pop(0) if own.script else 200
            message = {"role": "assistant", "content": GOOD.replace("-0.1", f"-{len(own.seen)}")}
            body = {"choices": [{"message": message}], "usage": {"total_tokens": 600}}
            data = json.dumps(body if status == 200 else {"error": {"message": self.headers["Authorization"]}}).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as own:
        own.script, own.seen, own.url = [], [], f"http://127.0.0.1:{own.server_port}/v1"
        threading.Thread(target=own.serve_forever, daemon=True).start()
        yield own
        own.shutdown()


@pytest.mark.slow
def test_a_servers_outage_uses_no_iteration_and_its_key_is_never_saved(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret-key")
    proposer = {"url": server.url, "model": "m", "key_variable": "OPENAI_API_KEY", "retries": 2, "token_budget": 1000}
    server.script = [401, 503, 429, 500, 503, 503]
    with pytest.raises(etude.EtudeError, match=r"401.*\[key\].*Check the key in OPENAI_API_KEY"):
        discover(proposer=proposer)
    with pytest.raises(etude.EtudeError, match=r"status 500.*No iteration was used"):
        discover(proposer=proposer)
    assert candidates() == []
    result = discover(proposer=proposer, search__iterations=9)
    assert (result["candidates"], result["tokens"], result["proposers"]) == (2, 1200, ["the language model m"])
    assert server.seen[-1][:2] == ("/v1/chat/completions", "Bearer sk-secret-key")
    assert not any(b"sk-secret" in file.read_bytes() for file in Path("run").rglob("*") if file.is_file())


def test_a_refused_prompt_costs_its_candidate_and_three_in_a_row_stop_the_search(server, capsys):
    server.script = [400, 200] * 4  # Each refusal is followed by a simple request, which is answered.
    settings = {"proposer": {"url": server.url, "model": "m"}, "search__iterations": 3, "search__in_flight": 1}
    with pytest.raises(etude.EtudeError, match=r"refused the last 3 requests \(status 400.*proposer.prompt_chars"):
        discover(**settings)
    assert discover(**settings)["failures"] == 3
    assert [own["error"][:41] for own in candidates()] == ["The server refused the prompt (status 400"] * 3
    assert "3 of 3 candidates were lost" in capsys.readouterr().err
    assert "status 400" not in Path("run/proposals/0003-1.prompt.md").read_text()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, compiled_once):
    """Three candidates, two at a time, of a task that is a Python object."""
    if not shutil.which("bwrap"):
        pytest.skip("bubblewrap is absent")
    out = tmp_path_factory.mktemp("search") / "run"
    return discover(search__iterations=3, search__workers=2, search__in_flight=2, ppo__short_steps=0, out=out)


def assert_same_search(unbroken):
    assert [own | {"seconds": 0} for own in candidates()] == [
        own | {"seconds": 0} for own in candidates(unbroken["path"])
    ]
    assert candidates()[0]["parent"] is None
    assert json.loads(Path("run/result.json").read_text())["by_seed"] == unbroken["by_seed"]


@pytest.mark.xdist_group("workers")
@pytest.mark.slow
def test_a_ray_worker_that_is_killed_loses_nothing(unbroken):
    pytest.importorskip("ray")
    Path("dying.py").write_text(DYING)
    words = ["discover", *WORDS[1:], "task=dying.py:task", *THREE, "search.ray=auto", "out=run"]
    # Without a network, since a Ray cluster that starts asks cloud providers' addresses who it is.
    offline = ["bwrap", "--unshare-net", "--die-with-parent", "--dev-bind", "/", "/"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "RAY_USAGE_STATS_ENABLED": "0"}
    environment["HOME"] = os.getcwd()  # For the token that it saves.
    result = subprocess.run(
        [*offline, sys.executable, "-c", ON_RAY, *words], capture_output=True, text=True, env=environment, timeout=400
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stderr.count("Its candidate is assessed again") == 1
    assert_same_search(unbroken)


@pytest.mark.xdist_group("workers")
@pytest.mark.slow
def test_a_killed_search_resumes_to_the_same_end_and_never_loads_torch(unbroken, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    Path("dying.py").write_text(DYING)
    words = ["discover", *WORDS[1:], "task=dying.py:task", *THREE, "out=run"]
    process = subprocess.Popen([sys.executable, "-m", "etude", *words], stderr=subprocess.PIPE, text=True)
    while not Path("run/proposals/0003-1.reply.md").exists() and process.poll() is None:
        time.sleep(0.05)
    process.kill()
    process.communicate(timeout=30)  # Its workers hold the pipe too, so they must have ended.
    assert (process.returncode, Path("died").exists()) == (-signal.SIGKILL, True)
    with Path("run/candidates.jsonl").open("a") as file:
        file.write('{"number": 2, "par')
    resumed = command(*words, python=["-X", "importtime"])
    assert "Resuming after candidate" in resumed.stderr
    assert "no language model was used" in resumed.stderr
    assert " torch._C\n" not in resumed.stderr
    assert_same_search(unbroken)


def test_a_search_refuses_other_settings_and_another_task_and_each_command_the_others_folder():
    discover(proposer__command="echo")
    with pytest.raises(etude.EtudeError, match=r"ppo.lr was 0.003 and is now 0.1"):
        discover(ppo__lr=0.1)
    with pytest.raises(etude.EtudeError, match="code has changed, in `success`"):
        discover(task=line(success=lambda state: state["goal"] > 99))
    with pytest.raises(etude.EtudeError, match="fields, actions or steps have changed"):
        discover(task=line(max_steps=13))
    with pytest.raises(etude.EtudeError, match="holds a search"):
        etude.train(model="tiny", data=[{"prompt": "1", "answer": "1"}], out="run")
    with pytest.raises(etude.EtudeError, match="holds a search"):
        etude.export("run")
    with pytest.raises(etude.EtudeError, match="holds a training run"):
        discover(out=shutil.copytree(TESTS / "format-1/team", "team"))


def test_try_prints_only_json():
    Path("bad.py").write_text("print('hello'\n")
    refused = command("discover", *WORDS, "--try", "bad.py")
    assert (refused.returncode, list(json.loads(refused.stdout))) == (1, ["error"])
    assert not Path("runs").exists()


@pytest.mark.slow
def test_the_manuals_gymnasium_example_runs(capsys):
    """At a small budget."""
    _, definition, use, *_ = re.findall(
        r"```python\n(.*?)```", (TESTS.parent / "docs/discovery.md").read_text(), re.DOTALL
    )
    Path("car.py").write_text(definition)
    assert discover(task="car.py:task", ppo__short_steps=0, out="runs/car")["failures"] == 0
    assert subprocess.run([sys.executable, "-c", use], capture_output=True, text=True).stdout.startswith("At the top:")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "grid-esy"}, "Did you mean 'grid-easy'"),
        ({"task": None}, "No task is set"),
        ({"steps": 3}, "Did you mean search.iterations"),
        ({"search__budget": "paper"}, "for the bundled tasks"),
        ({"proposer": {"url": "http://me:key@localhost/v1", "model": "m"}}, "no password"),
        ({"proposer": {"model": "m", "command": "cat"}}, "two proposers"),
        ({"proposer": {"command": "no-such-program"}}, "not a program that can run"),
    ],
)
def test_bad_settings_are_named_before_anything_is_written(settings, message):
    with pytest.raises(etude.EtudeError, match=message):
        discover(**settings)
    assert not Path("run").exists()
