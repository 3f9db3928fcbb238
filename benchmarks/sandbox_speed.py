"""Every gold solution of HumanEval and MBPP through the `code` reward, beside bare interpreters on the same work."""

import argparse
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from etude.config import load_config
from etude.cores import usable_cores
from etude.data import load_problems
from etude.rewards.code import read_program
from etude.rewards.grader import Grader
from etude.rewards.types import Attempt
from etude.runs.tables import text_table
from etude.types import Problem


def bare(problem: Problem) -> None:
    """Gold solutions are the data set's and not a model's, so they may run unconfined."""
    program = read_program(problem)
    steps = [source for source, _ in program.exam.steps]
    source = "\n".join([program.exam.given, *program.sources(program.gold), *steps])
    subprocess.run([sys.executable, "-S", "-"], input=source, text=True, capture_output=True)


def measure(file: str) -> dict[str, str]:
    config = load_config({"reward.use": "code"})
    problems = load_problems(file, "eval", config.data)
    attempts = [Attempt(problem, read_program(problem).gold, []) for problem in problems]
    with closing(Grader(config)) as grader:
        started = time.perf_counter()
        passed = sum(grade.correct for grade in grader.grade(attempts))
        sandboxed = time.perf_counter() - started
    started = time.perf_counter()
    list(ThreadPoolExecutor(usable_cores()).map(bare, problems))
    plain = time.perf_counter() - started
    times = {"Sandbox, s": f"{sandboxed:.1f}", "Bare, s": f"{plain:.1f}", "Ratio": f"{sandboxed / plain:.1f}"}
    return {"File": file, "Passed": f"{passed} of {len(problems)}"} | times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="humaneval.jsonl, mbpp.jsonl")
    print(text_table([measure(file) for file in parser.parse_args().files]))
