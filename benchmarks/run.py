"""Run one of the experiments behind docs/results.md. With no name, list them.

An experiment that is run as defined writes benchmarks/results/NAME.json, and the page's table of it. With --tiny,
--seeds, --only or a setting it is a trial, whose result stays beside its runs. The same command at the same commit goes
on from the runs that have finished. It exits with 1 if a target is missed.
"""

import argparse
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from measuring import results
from measuring.options import Options, seed_list
from measuring.results import Result, Table

from etude.config.sources import parse_overrides
from etude.errors import EtudeError, explained, suggestion
from etude.runs.tables import text_table

SEEDS, ONLY, SETTINGS = "--seeds", "--only", "key=value"


@dataclass(frozen=True)
class Experiment:
    place: str
    """Its module and function in experiments/. It is imported only when needed, since that takes seconds."""
    question: str
    takes: tuple[str, ...] = ()
    """The ways in which a trial may vary it."""

    @property
    def measure(self) -> Callable[[Options], Table]:
        return pkgutil.resolve_name(f"experiments.{self.place}")


ARMS, ARMS_BY_CASE = (SEEDS, SETTINGS), (SEEDS, ONLY, SETTINGS)
EXPERIMENTS = {
    "race": Experiment("race:race", "Seconds to a held-out accuracy, against TRL", (SEEDS,)),
    "race-tuning": Experiment("race:tuning", "The batch and rate that suit TRL in a race", (SEEDS, ONLY)),
    "first-try": Experiment("first_try:race", "The defaults on five real tasks, against TRL", ARMS_BY_CASE),
    "first-try-tuning": Experiment("first_try:tuning", "The route that suits TRL on each of those", (ONLY,)),
    "first-try-trl": Experiment("first_try:trls_side", "Where that route ends: the targets", (SEEDS, ONLY)),
    "reach": Experiment("reach:reach", "Those tasks with only a reward, against the last release", ARMS_BY_CASE),
    "larger-models": Experiment("imitation:larger_models", "The defaults on 360M and 1.7B models", ARMS_BY_CASE),
    "reasoning": Experiment("imitation:reasoning", "Whether bare answers shorten a model's working", ARMS),
    "imitation-speed": Experiment("imitation:step_speed", "A step of imitation, against TRL's SFTTrainer", (ONLY,)),
    "quickstart": Experiment("learning:quickstart", "What `make demo` learns", ARMS),
    "real-tasks": Experiment("learning:real_tasks", "The defaults, against a hand-set rate", ARMS_BY_CASE),
    "environment": Experiment("learning:environment", "Learning a game of several turns", ARMS),
    "precision": Experiment("learning:precision", "Learning in bf16, against fp32", ARMS_BY_CASE),
    "distillation": Experiment("learning:distillation", "On-policy distillation, against RL alone", ARMS),
    "broken-banks": Experiment("curator_claims:broken_banks", "The curator where problems are broken", ARMS_BY_CASE),
    "curator-table": Experiment("curator_claims:paper_table", "The paper's table, on small puzzles", ARMS_BY_CASE),
    "together": Experiment("curator_claims:together", "The defaults, against even draws and full groups", ARMS_BY_CASE),
    "together-wide": Experiment("curator_claims:together_wide", "The same, to a lower accuracy", ARMS),
    "curator": Experiment("curricula:curator", "The curator, against even draws, on word problems", ARMS),
    "curricula": Experiment("curricula:rivals", "The curator and its rivals, on the tiny model", ARMS),
    "shaped-rewards": Experiment("curricula:shaped_rewards", "The curator on other rewards and banks", ARMS_BY_CASE),
    "paper-curator": Experiment("curricula:paper_form", "The curator in its paper's form, on four banks", ARMS_BY_CASE),
    "pair-countdown": Experiment("pair_claim:with_working", "PAIR and its rivals, on Countdown with working", ARMS),
    "allocation": Experiment("allocation:long_replies", "Allocation where long replies teach little", ARMS),
    "allocation-short": Experiment("allocation:short_replies", "Allocation where replies are short", ARMS),
    "allocators": Experiment("allocation:rivals", "Every allocator, on the tiny model", ARMS),
    "audit": Experiment("allocation:audit", "The bias and noise of allocation's designs", (ONLY, SETTINGS)),
    "plan-path": Experiment("team_claims:plan_path", "A pretrained team on mazes, against its two controls", ARMS),
    "plan-path-long": Experiment("team_claims:plan_path_long", "That team, for long enough to pass 95%", ARMS),
    "coder-tester": Experiment("team_claims:coder_and_tester", "A pretrained coder and tester", ARMS),
    "team": Experiment("teams:word_problems", "AT-GRPO, against plain GRPO and one agent", ARMS),
    "team-mazes": Experiment("teams:mazes", "The same on the tiny model, and a policy for each role", ARMS),
    "search-modes": Experiment("discovery:with_the_mutator", "Evolving, against sampling as many", ARMS_BY_CASE),
    "search-model": Experiment("discovery:with_a_model", "The same, with a language model", ARMS_BY_CASE),
    "search-table": Experiment("discovery:paper_table", "LIMEN's five tasks in its four modes", (ONLY, SETTINGS)),
    "go1-shift": Experiment("discovery:go1_shift", "Go1 under stronger pushes than it trained on", (ONLY, SETTINGS)),
    "search-speed": Experiment("search_speed:against_release", "Candidates an hour, against the last release", (ONLY,)),
    "step-speed": Experiment("speed:against_trl", "A step's time and memory, against TRL", (ONLY,)),
    "image-step": Experiment("images:against_trl", "A step on images, against TRL", (ONLY,)),
    "scenes": Experiment("images:scenes", "What the defaults learn about pictures", ARMS),
    "busy-machine": Experiment("speed:busy_machine", "A step's time when every core is busy"),
    "two-processes": Experiment("speed:two_processes", "Two processes on one run, against one"),
    "memory-plan": Experiment("speed:memory_plan", "The planned peak of memory, against the measured one", (ONLY,)),
    "agent-speed": Experiment("agents:agent_speed", "A step through `agent`, against `environment`", (ONLY,)),
    "uneven-episodes": Experiment("agents:uneven_episodes", "A batch's time, against its slowest episode's"),
    "serving": Experiment("serving:against_transformers", "32 requests at once, against `transformers serve`", (ONLY,)),
    "serving-tuning": Experiment("serving:tuning", "The settings that suit `transformers serve`", (ONLY,)),
    "growth": Experiment("growth:growth", "How time and memory grow with the job", (ONLY,)),
    "export-rounding": Experiment("exports:rounding", "How much of a short run's gain 16 bits keep", (SEEDS,)),
    "export-gguf": Experiment("exports:gguf", "A GGUF export in llama.cpp, against its run"),
    "overheads": Experiment("overheads:overheads", "Other jobs, against plain ways of doing them", (ONLY,)),
    "code-reward": Experiment("overheads:code_reward", "The `code` reward on gold solutions", (ONLY,)),
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, add_help=False
    )
    parser.add_argument("name", nargs="?", metavar="NAME", help="the experiment")
    parser.add_argument("settings", nargs="*", metavar=SETTINGS, help="Etude's settings, for every run")
    parser.add_argument("-h", "--help", action="store_true", help="print this, or with NAME the experiment's method")
    parser.add_argument("--show", action="store_true", help="print NAME's published result in full, and run nothing")
    parser.add_argument("--page", action="store_true", help="write the page's tables from the published results")
    parser.add_argument("--data", type=Path, help="the folder with the data files that the experiment's help names")
    parser.add_argument("--tiny", action="store_true", help="only see that it works, with a random model")
    parser.add_argument(SEEDS, type=seed_list, metavar="0,1,2", help="other seeds than its own")
    parser.add_argument(ONLY, action="append", metavar="CASE", help="one of its cases; give it once for each")
    parser.add_argument("--processes", type=int, default=2, help="training runs at once, each with one thread")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"), help="default: %(default)s")
    return parser


def find(name: str) -> Experiment:
    if name not in EXPERIMENTS:
        raise EtudeError(
            f"There is no experiment '{name}'.{suggestion(name, EXPERIMENTS)} With no name, this lists them."
        )
    return EXPERIMENTS[name]


def options_of(given: argparse.Namespace, commit: str) -> Options:
    takes = find(given.name).takes
    for way, value in {SEEDS: given.seeds, ONLY: given.only, SETTINGS: given.settings}.items():
        if value and way not in takes:
            raise EtudeError(f"The experiment '{given.name}' takes no {way}.")
    if given.processes < 1:
        raise EtudeError(f"--processes must be 1 or more, not {given.processes}.")
    settings, data = parse_overrides(given.settings), given.data and given.data.absolute()
    if fixed := settings.keys() & {"seed", "out"}:
        raise EtudeError(f"An experiment sets each run's {min(fixed)}. Use --seeds or --out.")
    # A folder for each commit and size, so that no figure is taken from runs of other code or settings.
    variant = commit + "-tiny" * given.tiny + (f"-{results.digest(repr(settings))}" if settings else "")
    out = given.out.absolute() / given.name / variant
    return Options(out, data, given.tiny, given.seeds, given.only, settings, given.processes)


def run(given: argparse.Namespace) -> None:
    options = options_of(given, commit := results.commit())
    options.out.mkdir(parents=True, exist_ok=True)
    os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", TRANSFORMERS_VERBOSITY="error")
    table = find(given.name).measure(options)
    table = replace(table, missed=[]) if options.tiny else table  # The targets are for the real size.
    result = Result(command=f"run.py {given.name}", commit=commit, processor=results.processor(), table=table)
    result.write(file := options.out / "trial.json" if options.is_trial else results.RESULTS / f"{given.name}.json")
    print(f"{result.for_terminal()}\n\nThe result is in {file}.")
    if not options.is_trial:
        results.write_page()
    if table.missed:
        sys.exit(1)


def main(words: list[str]) -> None:
    parser = make_parser()
    given = parser.parse_intermixed_args(words)
    if given.help and given.name:
        experiment = find(given.name)
        print(f"{inspect.getdoc(experiment.measure)}\n\nA trial takes: {', '.join(['--tiny', *experiment.takes])}.")
    elif given.help:
        parser.print_help()
    elif given.page:
        results.write_page()
    elif not given.name:
        print(text_table([{"Experiment": name, "What it measures": e.question} for name, e in EXPERIMENTS.items()]))
    elif given.show:
        print(Result.read(given.name).for_terminal())
    else:
        run(given)


if __name__ == "__main__":
    try:
        with explained():
            main(sys.argv[1:])
    except EtudeError as error:
        sys.exit(str(error))
    except ModuleNotFoundError as error:
        sys.exit(f"This experiment needs the package '{error.name}'. `make setup` installs what all of them need.")
    except KeyboardInterrupt:
        sys.exit(130)
