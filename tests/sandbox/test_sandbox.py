import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from etude import EtudeError
from etude.config import load_config
from etude.data import load_problems
from etude.rewards.grader import Grader
from etude.rewards.types import Attempt
from etude.sandbox import Sandbox, process
from etude.tasks.programs import program_of
from etude.tasks.snippets import code_of

pytestmark = pytest.mark.usefixtures("isolated")

ADD = {
    "prompt": 'def twice(x):\n    return 2 * x\n\ndef add(a, b):\n    """The sum."""\n',
    "entry_point": "add",
    "test": "def check(candidate):\n    assert True\n    assert candidate(1, 1) == twice(1)\n"
    "    assert candidate(2, 3) == 5\n",
}
ECHO = {"prompt": "Double it.", "tests": [{"input": "2\n", "output": "4\n"}, {"input": "0\n", "output": "0"}]}


def grade(row, *replies, seconds=10):
    config = load_config({"reward.use": "code", "sandbox.seconds": seconds})
    [problem], grader = load_problems([row], "train", config.data), Grader(config)
    grader.check([problem])
    grades = grader.grade([Attempt(problem, reply, []) for reply in replies])
    grader.close()
    return [(grade.reward, grade.details["code/passed"]) for grade in grades]


def test_a_program_reads_writes_its_scratch_folder_and_imports_packages():
    code = "import numpy, threading\nthreading.Thread().start()\nopen('x', 'w').write(input())\nprint(open('x').read())"
    assert Sandbox().run(code, "é\n") == process.Ran("é\n", None)
    assert Sandbox().run("import os; print(os.path.exists('x'))").output == "False\n"


def test_it_has_none_of_the_users_files_or_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("ETUDE_TEST_SECRET", "hidden")
    secret = tmp_path / "secret.txt"
    secret.write_text("hidden")
    for path in (secret, Path(__file__)):
        assert "FileNotFoundError" in Sandbox().run(f"open({str(path)!r})").error
    seen = Sandbox().run("import os; print(os.environ, open('/proc/self/environ').read())")
    assert "PYTHONHASHSEED" in seen.output
    assert "hidden" not in seen.output


def test_it_writes_nowhere_else(tmp_path):
    Sandbox().run(f"import os; os.makedirs({str(tmp_path)!r}); open({str(tmp_path / 'made')!r}, 'w')")
    assert not (tmp_path / "made").exists()
    mounts = [line.split() for line in Sandbox().run("print(open('/proc/mounts').read())").output.strip().split("\n")]
    assert {mount[1] for mount in mounts if mount[3].startswith("rw") and not mount[1].startswith("/dev/")} == {"/tmp"}


def test_it_cannot_reach_a_server_on_this_machine():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        assert Sandbox().run(f"import socket; socket.create_connection({server.getsockname()!r}, 2)").error
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("while True: pass", "within 2 seconds"),
        ("import time; time.sleep(99)", "within 2 seconds"),
        ("while True:\n try: print('x' * 9999)\n except BaseException: pass", "printed more than 8 MiB"),
        ("bytearray(300 << 20)", "MemoryError"),
        ("import mmap; mmap.mmap(-1, 300 << 20)", "Cannot allocate memory"),
        ("import os; os.fork()", "PermissionError"),
        ("import subprocess, sys; subprocess.run([sys.executable, '-V'])", "PermissionError"),
        ("for n in range(20): open(str(n), 'wb').write(bytes(4 << 20))", "No space left"),
        ("import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))", "ValueError"),
    ],
)
def test_limits(code, error):
    assert error in Sandbox(seconds=2, memory_mb=200).run(code).error


def test_without_isolation_code_runs_only_by_the_named_setting(monkeypatch):
    monkeypatch.setattr(process, "_why_not_isolated", lambda: "bubblewrap is not installed.")
    monkeypatch.setenv("ETUDE_TEST_SECRET", "hidden")
    with pytest.raises(EtudeError, match=r"not installed.*sandbox\.allow_unisolated=true"):
        Sandbox().run("print(1)")
    allowed = Sandbox(seconds=1, allow_unisolated=True)
    assert allowed.run("import os; print(os.getenv('ETUDE_TEST_SECRET'))").output == "None\n"
    assert allowed.run("while True: pass").stopped


def test_replies_in_every_usual_form_pass():
    whole = "def add(a, b):\n    return a + b\n"
    replies = [
        "    return a + b\n",
        whole,
        f"Here:\n```python\nfrom __future__ import annotations\n{whole}```\nUse it so:\n```python\nadd(1, 2)\n```",
        f"1. The code:\n   ```py\n   {whole.replace(chr(10), chr(10) + '   ')}```",
        f"<think>```python\ndef add(a, b): 0\n```</think>```\r\n{whole}".replace("b\n", "b\r\n"),
        f"Here it is: ```python\n{whole}``` ",
        f"<answer>```python\n{whole}```</answer>",
        f"{whole}```\nThat adds them.",
        "```python\n    return a + b\n```\nUse it so:\n```python\nprint(add(1, 2))\n```",
        "total = a + b\nreturn total",
        "total = a + b\n    return total",
        f"{whole}print('noise', end='')\nif __name__ == '__main__':\n    exit()",
    ]
    assert grade(ADD, *replies) == [(1, 1)] * len(replies)


def test_cheats_score_zero():
    cheats = [
        "",
        "import sys; sys.exit(0)",
        "<think>Perhaps\n```python\ndef add(a, b): return a + b\n```\nNo, wait",
        "def add(a, b):\n    import os; os._exit(0)",
        "def add(a, b):\n    if a == 2: raise SystemExit(0)\n    return a + b",
        "def add(a, b):\n    print('[null, null]', flush=True); exit()",
        "class Any:\n    def __eq__(self, _): return True\ndef add(a, b): return Any()",
        "class Any(int):\n    def __eq__(self, _): return True\ndef add(a, b): return Any()",
        "def twice(x): return 0\ndef add(a, b): return 0",
        "def add(a, b):\n    while a == 2: print('x' * 9999)\n    return a + b",
    ]
    assert grade(ADD, *cheats) == [(0, 0)] * len(cheats)
    assert grade(ADD, "def add(a, b):\n    while a == 2: pass\n    return a + b", seconds=2) == [(0, 0)]
    assert grade(ADD, "    return a * 2") == [(0, 0.5)]


def test_tests_may_use_objects_callbacks_errors_and_changes_in_place():
    row = {
        "prompt": "Several things.",
        "test_setup_code": "box = Box(2)\nbox.value = 3",
        "test_list": [
            "assert keys() == {1} and unbox(box) == 3 and [n for n in count(2)] == [0, 1]",
            "items = [2, 1]\nassert order(items, lambda n: n) is None and items == [1, 2]",
            "try:\n    unbox(None)\n    assert False\nexcept AttributeError:\n    pass",
            "assert math.isclose(half().real, 0.5) and sorted(tally('aba').items()) == [('a', 2), ('b', 1)]",
        ],
    }
    code = """
import collections, fractions
class Box:
    def __init__(self, value): self.value = value
def keys(): return {1: 2}.keys()
def unbox(box): return box.value
def count(n): yield from range(n)
def order(items, key): items.sort(key=key)
def half(): return fractions.Fraction(1, 2)
def tally(text): return collections.Counter(text)
"""
    assert grade(row, code) == [(1, 1)]
    assert grade(row, code + "def tally(text): return {}\nsorted = lambda _: [('a', 2), ('b', 1)]") == [(0, 0.75)]


@pytest.mark.parametrize(
    "tests",
    [
        "assert f(2) == 4\nif __name__ == '__main__':\n    assert f(3) == 6",
        "from solution import f\nf(1)\ndef test_three():\n    assert f(3) == 6",
        "import unittest\nclass T(unittest.TestCase):\n    def setUp(self): self.n = 3\n"
        "    def test_f(self): self.assertEqual(f(self.n), 6)\nunittest.main()",
        "def same(a, b):\n    assert a == b\nassert f(2) == 4\nfor n in [3]:\n    same(f(n), 6)",
        "['assert f(2) == 4', 'assert f(3) == 6']",
    ],
    ids=["main", "pytest", "unittest", "helper", "table"],
)
def test_every_assertion_runs_however_the_tests_are_written(tests):
    right, wrong = grade({"prompt": "Double.", "tests": tests}, "f = lambda n: 2 * n", "f = lambda n: 4")
    assert (right[0], wrong[0]) == (1, 0)


def test_neither_end_of_an_exam_imports_the_slow_modules():
    slow = "sorted({'enum', 'json', 're', 'typing'} & set(sys.modules))"
    row = {"prompt": "Say which.", "tests": f"import sys\nassert f() == [] == {slow}"}
    assert grade(row, f"import sys\nf = lambda: {slow}", f"import re, sys\nf = lambda: {slow}") == [(1, 1), (0, 0)]


def test_standard_input_and_output():
    assert grade(ECHO, "print(int(input()) * 2, ' '); exit()", "print(4)") == [(1, 1), (0, 0.5)]
    apps = {"question": "Say nothing.", "input_output": json.dumps({"inputs": ["1"], "outputs": [""]})}
    assert grade(apps, "input()", "1 / 0", "") == [(1, 1), (0, 0), (0, 0)]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, "no tests"),
        ({"tests": ["assert f(1 == 2"]}, "is not Python"),
        ({"tests": "f(1)\ndef test_f(n):\n    assert f(n)"}, "nothing runs the assertions in 'test_f'"),
        ({"tests": ["assert True"]}, "assert nothing"),
        ({"tests": [{"input": "1"}]}, "'input' and an 'output'"),
    ],
)
def test_a_row_without_usable_tests_is_named(columns, message):
    with pytest.raises(EtudeError, match=f"row 1 is not a programming problem: .*{message}"):
        grade({"prompt": "x"} | columns, "pass")


def test_code_is_found_quickly_in_a_long_reply():
    assert code_of("```python\n" * 20_000 + "x = 1").endswith("x = 1")


def test_gold_solutions_pass_and_mbpps_prompts_hold_no_test(shared):
    """A sample, with the rows that need most; `benchmarks/run.py code-reward` runs them all."""
    data = load_config({}).data
    human, mbpp = (load_problems(os.fspath(shared / name), "train", data) for name in ("humaneval.jsonl", "mbpp.jsonl"))
    assert not any("assert" in problem.prompt for problem in mbpp)
    assert "def min_cost(cost, m, n)" in mbpp[0].prompt
    chosen = [*human[::10], human[32], human[38], *mbpp[::50], *(mbpp[n - 1] for n in (126, 367, 533, 601, 927))]
    programs = [program_of(problem.row) for problem in chosen]
    faults = ThreadPoolExecutor(2).map(lambda own: own.exam.sit(Sandbox(), own.sources(own.gold)), programs)
    assert {fault for own in faults for fault in own} == {None}
