"""In each built-in environment a scripted correct team wins, and scripted cheats do not."""

import json
import os
from concurrent.futures import Future
from contextlib import closing
from functools import cache

import pytest

from etude import EtudeError
from etude.config import load_config
from etude.data import load_problems
from etude.envs.adapters.state_passing import BUILT_IN, TeamWorld
from etude.tasks import TASKS, mazes, sudoku
from etude.teams import Outcome

pytestmark = pytest.mark.usefixtures("isolated")

SEARCH = """```python
from collections import deque
find = lambda marks: frozenset((r, c) for r, line in enumerate(grid) for c, x in enumerate(line) if x in marks)
free, [start], boxes, goals = find(".SGPB*+"), find("SP+"), find("B*"), find("G*+")
queue, seen = deque([(start, boxes, [])]), set()
while True:
    at, boxes, path = queue.popleft()
    if boxes == goals or not boxes and at in goals:
        break
    for move, (down, right) in dict(U=(-1, 0), D=(1, 0), L=(0, -1), R=(0, 1)).items():
        to, far = (at[0] + down, at[1] + right), (at[0] + 2 * down, at[1] + 2 * right)
        after = boxes - {to} | {far} if to in boxes else boxes
        if to in free and after <= free and len(after) == len(boxes) and (to, after) not in seen:
            seen.add((to, after))
            queue.append((to, after, path + [move]))
print(path)
```"""
FILL = """
def fill(cells):
    if "0" not in cells:
        return cells
    i = cells.index("0")
    peers = {x for j, x in enumerate(cells) if j // 4 == i // 4 or j % 4 == i % 4 or (j & 10) == (i & 10)}
    return next(filter(None, (fill(cells[:i] + d + cells[i + 1:]) for d in "1234" if d not in peers)), None)
print(list(map(int, fill("".join(grid)))))
"""
ADD = {"text": "Add two numbers.", "code": "def add(a, b):\r\n\treturn a + b", "test_list": ["assert add(40, 2) == 42"]}
DOUBLE = {"question": "Double it.", "tests": [{"input": "21", "output": "42"}], "solution": "print(2 * int(input()))"}
SUM = {"question": "What is 40 + 2?", "answer": "40 + 2 = 42\n#### 42"}


def repeat_the_tool(prompt):
    return "I agree: " + prompt.rpartition("It printed:")[2].partition("Decide")[0]


@cache
def rows_of(task):
    return TASKS[task].rows("eval")


def play(use, row, method="at-grpo", **script):
    """Each move's prompt and outcome."""
    config = load_config({"team.use": use, "team.method": method})
    [problem], moves = load_problems([row], "train", config.data), []
    with closing(TeamWorld(config, BUILT_IN[use]())) as world:
        env = world.spec().make(problem)
        prompt = env.reset(problem)
        for role in list(env.roles) * 2:
            step = env.step(script[role](prompt) if callable(script[role]) else script[role])
            step = step.result() if isinstance(step, Future) else step
            moves.append((prompt, Outcome(None, **step.details, done=step.done, success=step.success)))
            if step.done:
                break
            prompt = step.prompt()
    return moves


def summary(moves):
    return [(round(o.team, 3), o.local, bool(o.done), o.success) for _, o in moves]


@pytest.mark.parametrize(("use", "program"), [("plan-path", SEARCH), ("sokoban", SEARCH), ("sudoku", FILL)])
def test_a_right_program_and_a_planner_who_follows_it_win(use, program):
    for row in rows_of(use)[:6]:
        assert summary(play(use, row, tool=program, plan=repeat_the_tool)) == [(2, 0, False, False), (2, 0, True, True)]


def test_a_tiny_team_wins_by_reading_the_grid_and_copying():
    def call(prompt):
        return "{}{}-{}{}".format(*(n for mark in "*+" for n in divmod(prompt.index(mark) - 1, 6)))

    for row in rows_of("plan-path-tiny")[:20]:
        assert play("plan-path-tiny", row, tool=call, plan=lambda prompt: prompt.split("=")[1])[-1][1].success
    for wrong in ("99-00", "00-99", "00-00", "8", ""):
        assert not play("plan-path-tiny", row, tool=wrong, plan=lambda prompt: prompt.split("=")[1])[-1][1].success


@pytest.mark.parametrize(
    ("reply", "team", "local"),
    [
        ("[R, L, R, L]", 0, 0),
        ("[U]", 0, -0.1),
        ("[R, R, R]", 1 / 6, -0.1),  # It stops at the wall.
        ("I am at the goal already.", 0, -0.1),
        ("[]", 0, -0.1),
        ("Not [D]. Moves: ['right', 'down']", 2 / 6, 0),
        ("R D R R U L", 0 + 5 / 6, -0.1),
    ],
)
def test_walking_is_paid_by_true_distance_and_never_for_standing_or_bumping(reply, team, local):
    _, outcome = play("plan-path", {"prompt": "S.#.G\n....#"}, "single", plan=reply)[0]
    assert (outcome.team, outcome.local, outcome.success) == (pytest.approx(team), local, False)


def test_the_tool_agent_moves_nothing_and_later_turns_show_the_disagreement():
    moves = play("plan-path", {"prompt": "S..G"}, tool="print('[R, R, R]')", plan="[R]")
    assert summary(moves[:2]) == [(2, 0, False, False), (0.333, 0, False, False)]
    assert "the program gave RRR, the planner disagreed, and the action was R." in moves[2][0]
    assert ".S.G" in moves[2][0]
    crash = play("plan-path", {"prompt": "S..G"}, tool="print('[R, R, R]'); 1 / 0", plan="no")
    assert summary(crash[:1]) == [(0, -0.1, False, False)]
    assert "ZeroDivisionError" in crash[1][0]


def test_a_box_is_paid_for_once_and_cannot_go_through_another():
    level = {"prompt": "PBG..\n..BBG\n..G.."}
    first, second = summary(play("sokoban", level, "single", plan="[R]"))
    assert (first[0], second[0]) == (0.333, -0.333)
    assert summary(play("sokoban", level, "single", plan="[D, R, R]"))[0] == (0, -0.1, False, False)


def test_a_valid_sudoku_that_overwrites_a_clue_is_wrong():
    row = rows_of("sudoku")[0]
    clues = row["grid"].replace("\n", "")
    assert len(sudoku.full_grids()) == 288
    wins = [g for g in sudoku.full_grids() if play("sudoku", row, "single", plan=sudoku.as_lines(g))[0][1].success]
    assert wins == sudoku.completions(clues)
    other = next(grid for grid in sudoku.full_grids() if grid not in wins)
    assert summary(play("sudoku", row, "single", plan=other))[0] == (0, -0.1, False, False)
    assert summary(play("sudoku", row, "single", plan=clues))[0] == (0, 0, False, False)


def test_generated_puzzles_are_solvable_and_held_out():
    cells = "".join(row["grid"] for row in rows_of("plan-path")).replace("\n", "")
    assert len(cells) == 100 * len(rows_of("plan-path"))
    assert cells.count("#") / len(cells) == pytest.approx(0.22, abs=0.01)
    assert all(mazes.Maze.read(row["grid"]).solution() for row in rows_of("plan-path"))
    assert not {row["grid"] for row in rows_of("sokoban")} & {row["grid"] for row in TASKS["sokoban"].rows("train")}


@pytest.mark.parametrize(
    ("use", "row", "message"),
    [
        ("plan-path", {"prompt": "S#G"}, "no path"),
        ("plan-path", {"prompt": "S..\n.G"}, "rectangle"),
        ("sokoban", {"prompt": "PB"}, "as many goals"),
        ("sudoku", {"prompt": "0000 0000 0000 0000"}, "exactly one solution"),
        ("code", {"prompt": "Add.", "tests": ["assert add(1, 1) == 2"]}, "gold solution"),
        ("math", {"prompt": "Add."}, "has no answer"),
    ],
)
def test_a_row_that_does_not_suit_is_named(use, row, message):
    with pytest.raises(EtudeError, match=f"row 1.*{message}"):
        play(use, row)


def test_a_coder_and_a_tester_win_and_never_see_the_gold_tests():
    right, wrong = "def add(a, b): return a + b", "def add(a, b): return a * b"
    tests = "```python\nassert add(2, 2) == 4\n    assert add(1, 2) == 3, 'why'\n```"
    assert summary(play("code", ADD, coder=right, tester=tests)) == [(1, 0, False, True), (1, 1, True, True)]
    moves = play("code", ADD, coder=lambda prompt: right if "it returned 2" in prompt else wrong, tester=tests)
    assert [own[2:] for own in summary(moves)] == [(False, False)] * 2 + [(False, True), (True, True)]
    assert not any("42" in prompt or "a + b" in prompt for prompt, _ in moves)
    case = "```input\n3\n```\ngives\n```output\n6\n```"
    assert summary(play("code", DOUBLE, coder=DOUBLE["solution"], tester=case))[-1] == (1, 1, True, True)


@pytest.mark.parametrize("row", [ADD, DOUBLE], ids=["a function", "standard input"])
def test_the_coder_and_the_tester_demonstrate_replies_that_win(row):
    config = load_config({"team.use": "code"})
    with closing(TeamWorld(config, BUILT_IN["code"]())) as world:
        coder, tester = (reply for _, reply in world.demonstrations(load_problems([row], "train", config.data)))
    assert summary(play("code", row, coder=coder, tester=tester)) == [(1, 0, False, True), (1, 1, True, True)]


@pytest.mark.parametrize(
    "tests", ["", "assert True", "assert add(1, 1) == add(1, 1)", "assert add(1, 1) == 2 or True", "assert abs(1) == 1"]
)
def test_empty_tests_earn_nothing_and_end_nothing(tests):
    assert summary(play("code", ADD, coder="def add(a, b): return 0", tester=tests))[1] == (0, -0.1, False, False)


def test_the_gold_tests_do_not_stop_an_episode_and_agreeing_does_not_win_it():
    assert summary(play("code", ADD, coder=ADD["code"], tester="assert add(1, 1) == 3"))[1] == (1, 0, False, True)
    colluding = play("code", ADD, coder="def add(a, b): return 0", tester="assert add(1, 1) == 0")
    assert summary(colluding)[1] == (0, 0, True, False)


@pytest.mark.parametrize(
    ("reasoner", "tool", "second_move"),
    [
        ("So \\boxed{42}", "print('The answer is', 40 + 2.0)", (1, 1, True, True)),
        ("So \\boxed{41}", "print(41)", (0, 0, True, False)),
        ("So \\boxed{41}", "print(42)", (0, 1, False, False)),
        ("It is 41 or 42", "print('41 or 42')", (0, -0.1, False, False)),
        ("Hmm", "pass", (0, -0.1, False, False)),
        ("So \\boxed{42}", "print(42); 1 / 0", (1, -0.1, False, True)),
    ],
)
def test_mathematics(reasoner, tool, second_move):
    assert summary(play("math", SUM, reasoner=reasoner, tool=tool))[1] == second_move


@pytest.mark.parametrize("name", ["gsm8k_test.jsonl", "math500.jsonl"])
def test_a_scripted_team_wins_real_mathematics_without_being_shown_it(shared, name):
    for problem in load_problems(os.fspath(shared / name), "eval", load_config({}).data)[:3]:
        moves = play("math", problem.row, reasoner=f"\\boxed{{{problem.answer}}}", tool=f"print({problem.answer!r})")
        assert summary(moves) == [(1, 1, False, True), (1, 1, True, True)]
        assert all(prompt.rpartition("\n\n")[0] == problem.prompt for prompt, _ in moves)


def test_a_scripted_team_wins_humaneval(shared):
    row = json.loads((shared / "humaneval.jsonl").read_text().splitlines()[0])
    moves = play("code", row, coder=row["canonical_solution"], tester="assert has_close_elements([1.0], 0.5) is False")
    assert summary(moves)[-1] == (1, 1, True, True)
