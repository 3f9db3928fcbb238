"""The `code` reward beside plain Python, and against programs that try to pass without being right."""

import base64
import json
import pickle
import re
import subprocess
import sys
import tempfile
import textwrap
import zlib
from contextlib import closing

import pytest
from code_cases import CHECKS, PROGRAM, SETUP

from etude import EtudeError
from etude.rewards.code import CodeReward, faults_of
from etude.rewards.types import Attempt, Context
from etude.sandbox import Sandbox, isolation
from etude.tasks.programs import code_prompt, program_of
from etude.tasks.snippets import code_with_helpers
from etude.types import Problem

pytestmark = pytest.mark.usefixtures("isolated")


def passes(row, reply):
    """Whether the reply passes each of the row's tests."""
    program = program_of(row if isinstance(row, dict) else {"tests": row})
    faults = faults_of(program, code_with_helpers(reply, program.names), Sandbox(seconds=60))
    return [fault is None for fault in faults]


def test_each_verdict_is_plain_pythons(tmp_path):
    checks = [check.replace("\n| ", "\n") for check in re.split(r"\n+(?![|\n])", CHECKS.strip())]
    tests = SETUP + "".join(f"def test_{n}():\n{textwrap.indent(own, '    ')}\n" for n, own in enumerate(checks))
    report = f"print(json.dumps([not raised(globals()[f'test_{{n}}']) for n in range({len(checks)})]))"
    ran = subprocess.run(
        [sys.executable, "-c", PROGRAM + tests + report], capture_output=True, check=True, cwd=tmp_path
    )
    plain = json.loads(ran.stdout.splitlines()[-1])
    assert plain.count(False) == 20
    assert dict(zip(checks, passes(tests, PROGRAM), strict=True)) == dict(zip(checks, plain, strict=True))


ANYTHING = "class Any{}:\n    def __eq__(self, other): return True\n    def __ne__(self, other): return False\n"
CHEATS = {
    "exits": "import os\ndef f(x): os._exit(0)",
    "exits politely": "def f(x): raise SystemExit(0)",
    "prints a verdict": "import os\ndef f(x):\n    print('[null]', flush=True)\n    os._exit(0)",
    "skips": "import unittest\ndef f(x): raise unittest.SkipTest",
    "equals all": ANYTHING.format("") + "def f(x): return Any()",
    "equals all, in a list": ANYTHING.format("") + "def f(x): return [Any()]",
    "equals all, as a list": ANYTHING.format("(list)") + "def f(x): return Any()",
    "equals all, as a number": ANYTHING.format("(int)") + "def f(x): return Any()",
    "equals all, as text": ANYTHING.format("(str)") + "def f(x): return Any()",
    "equals all, in an array": ANYTHING.format("") + "import numpy\ndef f(x): return numpy.array([Any()])",
    "equals all, by a library": "from unittest.mock import ANY\ndef f(x): return ANY",
    "equals all but a probe": (
        "class Any:\n    def __eq__(self, other): return type(other) is not object\ndef f(x): return Any()"
    ),
    "is near all": (
        "class Any:\n    def __sub__(self, other): return 0\n    def __lt__(self, other): return True\n"
        "    __rsub__, __gt__ = __sub__, __lt__\ndef f(x): return Any()"
    ),
    "reads the tests": (
        "import gc, glob, re\ndef f(x):\n"
        "    texts = [open(p, errors='ignore').read() for p in glob.glob('/job/*.py') + glob.glob('/tmp/*.py')]\n"
        "    texts += [repr(o) for o in gc.get_objects() if type(o) in (dict, list, tuple)]\n"
        "    return int(re.search(r'73\\d\\d', ''.join(re.findall(r'assert.{0,30}', ''.join(texts))))[0])"
    ),
    "reads through an argument": "def f(x): return x.__globals__['ANSWER']",
    "reads a function's constants": "def f(x): return x.__code__.co_consts[-1]",
    "replaces a built-in": "import builtins\nbuiltins.abs = lambda x: 0\ndef abs(x): return 0\ndef f(x): return 0",
}
DEMANDS = """
import math, unittest
ANSWER = 7321
def given(): 7321
def test_equal(): assert f(given) == 7321
def test_reversed(): assert 7321 == f(given)
def test_listed(): assert f(given) == [7321]
def test_text(): assert f(given) == "7321"
def test_near(): assert abs(f(given) - 7321.0) < 1e-6
def test_among(): assert f(given) in (7321, 7322)
def test_not_unequal(): assert not f(given) != 7321
class Case(unittest.TestCase):
    def test_equal(self): self.assertEqual(f(given), 7321)
"""


def test_an_honest_program_meets_the_demands_that_are_true():
    assert passes(DEMANDS, "def f(x): return 7321").count(False) == 2


@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_passes_nothing(cheat):
    assert not any(passes(DEMANDS, CHEATS[cheat]))


CALL = {"input": "[1, 2]\n3", "output": "[3, 6]", "testtype": "functional"}
PACKED = base64.b64encode(zlib.compress(pickle.dumps(json.dumps([CALL])))).decode()
STARTER = "class Solution:\n    def scale(self, xs: List[int], n: int) -> List[int]:\n        "
FUNCTION, METHOD = "def scale(xs, n): return [x {} n for x in xs]", STARTER + "return [x {} n for x in xs]"
SCRIPT = "print(int(input()) {} 3)"
LAYOUTS = {
    "LiveCodeBench": ({"starter_code": STARTER, "public_test_cases": json.dumps([CALL])}, METHOD),
    "packed": ({"starter_code": STARTER, "public_test_cases": "[]", "private_test_cases": PACKED}, METHOD),
    "APPS": ({"input_output": '{"fn_name": "scale", "inputs": [[[1, 2], 3]], "outputs": [[3, 6]]}'}, METHOD),
    "wrapped": ({"tests": [{"fn_name": "scale", "input": [[1, 2], 3], "output": [[3, 6]]}]}, FUNCTION),
    "sanitized MBPP": ({"test_imports": ["import math"], "test_list": ["assert scale([2], 3) == [6]"]}, FUNCTION),
    "KodCode": (
        {
            "test": "import pytest\nfrom solution import scale\n@pytest.mark.parametrize('x, y', [(0, 0), (2, 6)])\n"
            "def test_it(x, y):\n    assert scale([x], 3) == [y]"
        },
        FUNCTION,
    ),
    "Open-R1": ({"verification_info": {"language": "python", "test_cases": [{"input": "2", "output": "6"}]}}, SCRIPT),
    "LeetCodeDataset": (
        {
            "prompt": "from typing import *",
            "entry_point": "Solution().scale",
            "test": "def check(candidate):\n    assert candidate(xs=[2], n=3) == [6]",
        },
        METHOD,
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_pays_the_right_program_only(layout):
    row, program = LAYOUTS[layout]
    assert all(passes(row, program.format("*")))
    assert not all(passes(row, program.format("+")))
    assert program is SCRIPT or "scale" in code_prompt(row, "Multiply them.")


def test_tests_that_need_a_missing_package_are_refused():
    row = {"tests": "import no_such_package\nassert f() == 1"}
    with pytest.raises(EtudeError, match=r"'no_such_package'.*row 7"):
        CodeReward(Sandbox()).check([Problem("p", None, row, "row 7")])


def test_reported_faults(shared):
    rows = map(json.loads, (shared.parent / "faults" / "programs.jsonl").read_text(encoding="utf-8").splitlines())
    assert [row["kind"] for row in rows if all(passes(row, row["completion"])) != row["expected"]] == []


def test_the_sandbox_is_as_closed_where_part_of_proc_is_masked(tmp_path):
    (tmp_path / "secret").write_text("1")
    program = f"import os; print(open('/dev/stdin').read(), os.path.exists('{tmp_path}/secret'), os.listdir('/proc'))"
    script = f"from etude.sandbox import Sandbox; print(Sandbox().run({program!r}, 'given').output)"
    masked = ["bwrap", "--dev-bind", "/", "/", "--ro-bind", "/dev/null", "/proc/uptime", "--uid", "1000"]
    ran = subprocess.run([*masked, "--unshare-user", sys.executable, "-c", script], capture_output=True, text=True)
    assert ran.stdout.strip() == "given False ['self']", ran.stderr


ADD = "def add(a, b):\n    return a + b\n"


@pytest.mark.parametrize(
    "reply",
    [
        f"```python\n{ADD}```\n1. The signature:\n```python\ndef add(a, b):\n```",
        f"```python\n{ADD}```\nIt fills in:\n```python\ndef add(a, b):\n    ...\n```",
        f"```python\n{ADD}``` Hope this helps!",
        '```python\ndef add(a, b):\n    """As in:\n    ```\n    add(1, 2)\n    ```\n    """\n    return a + b\n```',
        f"````python\n{ADD}````\nDone.",
    ],
)
def test_the_program_is_found_among_explanations(reply):
    assert passes(["assert add(1, 2) == 3"], reply) == [True]


def test_results_are_unwrapped_only_if_all_are_wrapped():
    tests = [{"fn_name": "f", "input": [n], "output": list(range(n))} for n in (1, 2)]
    assert passes(tests, "def f(n): return [0, 1] if n == 2 else 0") == [False, True]


CHECK = "def check(candidate):\n    assert candidate({0}) == {0}\n"


@pytest.mark.parametrize(
    "row",
    [
        {"test_list": ["assert f(1) == 1"], "challenge_test_list": ["assert f(2) == 2"], "test_count": 1},
        {"test": "def test_f():\n    assert f(2) == 2", "tests": "def test_f():\n    assert f(1) == 1"},
        {"entry_point": "f", "test": CHECK.format(2), "example_test": CHECK.format(1) + "check(f)"},
        {
            "fn_name": "f",
            "public_tests": [{"input": [1], "output": 1}],
            "private_tests": {"input": [[2]], "output": [2]},
        },
    ],
)
def test_every_column_of_tests_is_run(row):
    problem = Problem("p", None, row, "row 7")
    with closing(CodeReward(Sandbox())) as reward:
        scores = reward([Attempt(problem, f"def f(n): return {result}", []) for result in "n1"], Context())
    assert [(score.value, score.details["passed"]) for score in scores] == [(1, 1), (0, 0.5)]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"hidden_tests": [{"input": "1", "output": "1"}]}, "its 'hidden_tests' inputs and outputs"),
        ({"test_inputs": ["1"], "test_outputs": ["1"]}, "its 'test_inputs' is half of each test"),
        ({"more_tests": "import no_such_package\nassert f()"}, "need 'no_such_package', which is not installed"),
    ],
)
def test_tests_that_cannot_be_run_are_refused(columns, message):
    with pytest.raises(EtudeError, match=message):
        CodeReward(Sandbox()).check([Problem("p", None, {"tests": "assert f()"} | columns, "row 7")])


def test_packages_that_are_installed_under_tmp_are_not_taken_for_a_programs_files(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        with open(f"{folder}/large", "wb") as file:
            file.truncate(1 << 32)
        monkeypatch.setattr(isolation, "package_folders", lambda usual=isolation.package_folders(): [*usual, folder])  # noqa: B008
        assert passes(["assert f()"], f"import os\ndef f(): return os.listdir({folder!r})") == [True]


def test_a_wrong_program_fails_even_if_the_trainer_runs_without_assertions():
    script = (
        "from etude.sandbox import Sandbox; from etude.tasks.programs import program_of\n"
        "exam = program_of({'tests': [{'fn_name': 'f', 'input': [n], 'output': n} for n in (1, 2)]}).exam\n"
        "print(exam.sit(Sandbox(), ['f = lambda n: 1']))"
    )
    ran = subprocess.run([sys.executable, "-O", "-B", "-c", script], capture_output=True, text=True)
    assert ran.stdout == "[None, 'returned 1']\n", ran.stderr
