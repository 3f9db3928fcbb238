"""The `math` reward."""

import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from etude.config.data import Data
from etude.data import load_problems
from etude.rewards.answers import is_right
from etude.rewards.types import Attempt, Context
from etude.rewards.verifiers import Math
from etude.types import Problem

RIGHT = [
    ("18", "18"),
    (r"So \boxed{18}. That took 3 steps.", "18"),
    (r"\boxed{18} and again \boxed{18}", "18"),
    (r"First \boxed{5}, no: \boxed{18}", "18"),
    (r"\boxed{\$18.00}", "18"),
    (r"\boxed{18 \text{ dollars}}", "18"),
    (r"\boxed{x = 18}", "18"),
    ("9 * 2 = 18\n#### 18", "18"),
    ("#### 18 eggs\n\nQuestion: 4 more?", "18"),
    ("#### Step 1\nTake 9.\n#### Step 2\nSo she makes $18.", "18"),
    ("<think>\\boxed{3}</think><answer>18</answer>", "18"),
    ("She sells 9 eggs. She makes $18 every day.", "18"),
    ("She pays $2 each, so she makes $18 in all.", "18"),
    ("The answer is **18**, since 9 doubled is what 2 days give.", "18"),
    ("The final answer is: 9 * 2 = 18", "18"),
    ("Answer: 18\nI checked it 2 times.", "18"),
    ("So it is 18. I hope that helps!", "18"),
    ("She has eighteen eggs.", "18"),
    ("She makes 18 dollars (9 times 2).", "18"),
    ("The total is 1,200.", "1200"),
    ("It is 1200", "1,200"),
    ("It falls to \N{MINUS SIGN}3.", "-3"),
    ("25", "025"),
    ("It is -1234.", "\N{MINUS SIGN}1 234"),
    ("That is 25%.", "25"),
    ("It is 1/2.", "0.5"),
    ("About 0.333333.", r"\frac{1}{3}"),
    (r"So the value is $\frac{1}{2}$.", "0.5"),
    (r"\frac{1}{2}", "0.5"),
    (r"The answer is $2\sqrt{2}$.", r"\sqrt{8}"),
    (r"\boxed{(3, \pi/2)}", r"\left( 3, \frac{\pi}{2} \right)"),
    (r"\boxed{\frac{1}{2^{99}}}", "1/2^99"),
    ("The answer is Paris.", "paris"),
    ("So the winner is Evelyn.", r"\text{Evelyn}"),
    ("So it is 3/4.", r"\frac{3}{4}"),
    ("The answer is x+1.", "1+x"),
    ("It is 4.", r"Add them: $2+2=\boxed{4}$."),
    ("The smallest of 59, 23, 81 is 23.", "23"),
    ("23 is the smallest of 59, 23, 81.", "23"),
    ("She has 18 eggs left after 2 days.", "18"),
    ("So 2 people finish in 18 days.", "18"),
    ("The answer is 20. Wait, actually the answer is 18.", "18"),
    (r"He made a profit of \$70{,}000.", "70000"),
    ("The answer is 70 000", "70000"),
    ("The answer is 3√13", r"3\sqrt{13}"),
    ("It takes 2 1/2 hours.", "2.5"),
    ("The answer is 18 thousand.", "18000"),
    (r"\boxed{\textbf{(B)}\ 12}", "B"),
    ("The correct option is B) 12", "B"),
    ('{"answer": 18, "confidence": 0.9}', "18"),
    ("Janet makes **$18** from 9 eggs.", "18"),
    ("18\n\nExplanation: she sells 9 eggs at $2 each.", "18"),
    ("Tom has 7 apples after buying 4 more.", "7"),
    ("It is 5m long.", "5"),
]
WRONG = [
    ("The answer is not 18.", "18"),
    ("The answer is between 18 and 20.", "18"),
    ("It is between 16 and 18.", "18"),
    ("It is more than 18.", "18"),
    ("The answer is 18 million.", "18"),
    ("The answer is 18k.", "18"),
    (r"\boxed{18 \text{ million}}", "18"),
    ("The answer is 3x", "3"),
    ("The answer is 5i.", "5"),
    ("The answer is 3².", "3"),
    ("The answer is 18. Wait, no, it is 20.", "18"),
    ("<think>maybe it's 18", "18"),
    (r"\boxed{17} or \boxed{18}", "18"),
    ("It is 3:30 pm", "30"),
    ("It is (A) or (B).", "B"),
    ("", "18"),
    ("I do not know.", "18"),
    ("180", "18"),
    (r"The value is \sqrt{18}.", "18"),
    ("It is one hundred and eighteen.", "18"),
    ("18.5", "18"),
    ("It is -18.", "18"),
    ("It is 1,018.", "18"),
    ("It is 1/18.", "18"),
    ("It is 2^18.", "18"),
    (r"It is 18\sqrt{2}", "18"),
    (r"18 is a start, but \boxed{19}", "18"),
    (r"\boxed{18}, no: \boxed{5}", "18"),
    (r"\boxed{17, 18}", "18"),
    ("The answer is 17 or 18.", "18"),
    ("The answer is 18 or 17.", "18"),
    ("The answer is 18, 19, 20.", "18"),
    ("17, 18", "18"),
    ("She has 18. So she keeps 9.", "18"),
    ("#### 19\n18", "18"),
    (r"\boxed{1/2^99}", "1/2^98"),
    (r"\boxed{\frac{1}{2^{99}}}", r"\frac{1}{2^{98}}"),
    (r"\boxed{0.0000001}", "0.0000002"),
    (r"\boxed{0}", r"\frac{1}{2^{98}}"),
    ("0.33", r"\frac{1}{3}"),
    ("The answer is not Paris.", "Paris"),
    (r"\boxed{risPa}", "Paris"),
    (r"\boxed{1/0}", "1"),
    ("59 is the smallest of 59, 81, 23.", "23"),
]


@pytest.mark.parametrize(("completion", "gold"), RIGHT)
def test_right(completion, gold):
    assert is_right(completion, gold, question="What do 2 people have after 2 days?")


@pytest.mark.parametrize(("completion", "gold"), WRONG)
def test_wrong(completion, gold):
    assert not is_right(completion, gold)


KINDS = (Path(__file__).parent / "answer_kinds.txt").read_text(encoding="utf-8").splitlines()[1:]


def test_units_notations_choices_and_hedges():
    cases = [line.replace("⏎", "\n").split(" | ", 2) for line in KINDS]
    assert [case for case in cases if is_right(case[2], case[1]) != (case[0] == "1")] == []


def test_the_question_decides_what_a_scale_means():
    assert is_right("It is 18 million.", "18", "How many million?")
    assert not is_right(r"\boxed{2k}", "2000", "Give it in terms of k.")


@pytest.mark.parametrize(
    "unit", ["So it goes. ", "\\[", "$1 ", "1 ", "1", "a", "\\boxed{", "#### ", "answer is ", "<answer>", " ", "\n"]
)
def test_an_answer_is_found_before_any_long_tail(unit):
    assert is_right("<answer>42</answer>" + unit * 20_000, "42")


def test_reported_faults(shared):
    rows = map(json.loads, (shared.parent / "faults" / "answers.jsonl").read_text(encoding="utf-8").splitlines())
    assert [row for row in rows if is_right(row["completion"], row["answer"], row["prompt"]) != row["expected"]] == []


@pytest.mark.parametrize("file", ["math500", "mawps_train", "mawps_test", "svamp", "gsm8k_test"])
def test_every_gold_accepts_itself_and_refuses_another_digit(shared, file):
    for gold in {problem.answer for problem in load_problems(str(shared / f"{file}.jsonl"), "eval", Data())}:
        other = re.sub(r"\d", lambda digit: str((int(digit[0]) + 1) % 10), gold, count=1)
        assert is_right(f"The answer is ${gold}$.", gold)
        assert other == gold or not is_right(f"\\boxed{{{other}}}", gold), gold


def scores(reward, pairs, context=None):
    attempts = [Attempt(Problem("p", gold, {}, "here"), text, []) for text, gold in pairs]
    return [score.value for score in reward(attempts, context or Context())]


def test_a_power_tower_ends_its_worker_and_scoring_goes_on_from_any_thread():
    pairs = [(r"\boxed{\sqrt{4}}", "2"), (r"\boxed{9^{9^{9^{9^{9}}}}}", "2"), (r"\boxed{\sqrt{9}}", "3")]
    context = Context()
    with closing(Math(timeout=1)) as reward, ThreadPoolExecutor(1) as thread:
        assert scores(reward, pairs, context) == [1, 0, 1]
        assert thread.submit(scores, reward, pairs).result() == [1, 0, 1]
    assert context.metrics["math_timeouts"] == [1]


def test_real_solutions_pass_and_their_neighbours_fail(shared):
    gsm8k = load_problems(str(shared / "gsm8k_test.jsonl"), "eval", Data())
    assert all(is_right(problem.row["answer"], problem.answer) for problem in gsm8k)
    assert not any(is_right(p.row["answer"], str(int(p.answer.replace(",", "")) + 1)) for p in gsm8k)
    rows = [json.loads(line) for line in (shared / "math500.jsonl").read_text(encoding="utf-8").splitlines()]
    assert [row["answer"] for row in rows if not is_right(row["solution"], row["answer"])] == []
    pairs = itertools.pairwise(rows)
    accepted = [(a["answer"], b["answer"]) for a, b in pairs if is_right(a["solution"], b["answer"])]
    assert [(given, gold) for given, gold in accepted if given != gold] == [("5", "x=5")]
