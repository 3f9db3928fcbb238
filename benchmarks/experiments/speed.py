"""A step's time and memory: against TRL, on a busy machine, in two processes, and against the plan."""

import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import planned_memory
import torch
import workloads
from measuring.arms import read_metrics, tiny_model
from measuring.options import Options, cached
from measuring.results import Table, digest
from step_speed import time_steps
from workloads import WORKLOADS, Workload

from etude import EtudeError
from etude.utils.cores import allowed_cores

BUSY_LIMIT = 3
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
PROBLEMS_A_PROCESS, TIMED_STEPS = 2, 2


def _steps(options: Options, side: str, workload: Workload, one_thread: bool = True) -> dict:
    if options.tiny:
        workload = replace(workload, shape="tiny", new_tokens=2, steps=1)
    gsm8k = None if workload.shape else options.data / "gsm8k_train.jsonl"
    return time_steps(side, workload, _dtype(), gsm8k, options.out, one_thread)


def _dtype() -> str:
    return "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"


def against_trl(options: Options) -> Table:
    """A step's processor time and peak memory, in Etude and in TRL's GRPOTrainer, each with one thread.

    Both compute in bf16 if the processor has it. --data holds gsm8k_train.jsonl. It needs the `benchmarks` extra, and
    takes about 20 minutes. Each workload has a target of speed, and Etude must take no more memory than TRL.
    """

    def measured(side: str, work: Workload) -> tuple[float, float]:
        work = replace(work, title="", target=None)
        found = cached(options.out / f"{side}-{digest(repr(work))}.json", partial(_steps, options, side, work))
        return statistics.median(found["processor_seconds"]), found["gib"]

    rows, missed = [], []
    for workload in options.cases(WORKLOADS).values():
        # Workloads that are the same to a side share its measurement.
        their_seconds, their_gib = measured("trl", replace(workload, half_flat=False, compiles=True))
        our_seconds, our_gib = measured("etude", replace(workload, trl_masters="float32"))
        row = {"Work": workload.title, "TRL, s": their_seconds, "Etude, s": our_seconds}
        row |= {"Speed": their_seconds / our_seconds, "Target": workload.target}
        rows.append(row | {"TRL, GiB": their_gib, "Etude, GiB": our_gib, "Type": _dtype()})
        missed += [workload.title] * bool(workload.target and (row["Speed"] < workload.target or our_gib > their_gib))
    return Table(rows, {"Target": "g"}, ["TRL, GiB", "Etude, GiB", "Type"], missed)


def busy_machine(options: Options) -> Table:
    """A step of the pretrained model on all cores, with a busy process on each, against a step on a quiet machine.

    --data holds gsm8k_train.jsonl. A fair share of the cores would make it twice as slow, and the target is 3 times.
    """

    def step_seconds() -> float:
        return statistics.median(_steps(options, "etude", WORKLOADS["informative"], one_thread=False)["seconds"])

    quiet = step_seconds()
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(allowed_cores())]
    try:
        slowdown = step_seconds() / quiet
    finally:
        for other in others:
            other.kill()
            other.wait()
    return Table([{"Times as long": slowdown}], missed=[f"{BUSY_LIMIT} times as long"] * (slowdown > BUSY_LIMIT))


def two_processes(options: Options) -> Table:
    """Two processes on one run, against one process, and against two runs that share nothing. Each has one thread.

    The pretrained model trains with LoRA on the same problems of GSM8K, 2 × 8 × 32 tokens a step for each process. A
    made-up reward makes every group teach. The sides take turns, in two rounds. --data holds gsm8k_train.jsonl.
    """
    sides = {"One process": (1, 1), "Two, on one run": (2, 1), "Two independent runs": (1, 2)}
    rounds = [
        {name: _tokens_a_second(options, *side) for name, side in sides.items()}
        for _ in range(1 if options.tiny else 2)
    ]
    rows = [{"Side": name, "Tokens a second": statistics.fmean(own[name] for own in rounds)} for name in sides]
    for row in rows[1:]:
        row["Speed, by round"] = [own[row["Side"]] / own["One process"] for own in rounds]
    return Table(rows, {"Speed, by round": ".2f"}, ["Speed, by round"])


def _tokens_a_second(options: Options, processes: int, runs: int) -> float:
    """The rate of all the runs together. A run of two processes takes the same problems in half the steps."""
    warm_steps = 2 // processes
    settings = [f"data.train={options.data / 'gsm8k_train.jsonl'}", "data.eval=", "curriculum=uniform"]
    settings += [f"reward={workloads.__file__}:alternating", f"rollout.problems={processes * PROBLEMS_A_PROCESS}"]
    settings += ["rollout.max_tokens=32", f"steps={warm_steps * (TIMED_STEPS + 1)}"]
    settings += [f"model={tiny_model(options)}"] if options.tiny else []
    command = [sys.executable, *(TORCHRUN if processes > 1 else []), "-m", "etude", "train", "gsm8k", *settings]
    with tempfile.TemporaryDirectory() as folder:
        outs = [Path(folder, str(number)) for number in range(runs)]
        children = [subprocess.Popen([*command, f"out={out}"]) for out in outs]
        if any([child.wait() for child in children]):  # noqa: C419 - all must end first.
            raise EtudeError("A run failed, as said above.")
        ends = [(rows[warm_steps - 1], rows[-1]) for rows in map(read_metrics, outs)]
    return sum((last["tokens"] - first["tokens"]) / (last["seconds"] - first["seconds"]) for first, last in ends)


def memory_plan(options: Options) -> Table:
    """The peak that `etude plan` foresees, against that of two real steps, on random models of real shapes.

    Every reply runs to its limit, every group teaches, and `optim.memory_gib` caps the memory as a card would. The peak
    is the growth of the process's resident memory. The target is an error of at most 20%.
    """
    rows, missed = [], []
    for name, case in options.cases(planned_memory.CPU_CASES).items():
        case = replace(case, shape="tiny", prompt=4, new=2) if options.tiny else case
        found = cached(options.out / f"{name}.json", partial(planned_memory.measure, case))
        planned, measured = found["planned_gib"], found["measured_gib"]
        row = {"Case": f"{case.shape}, {name}", "Planned, GiB": planned, "Measured, GiB": measured}
        rows.append(row | {"Error, %": 100 * (planned / measured - 1)})
        missed += [name] * (not found["passed"])
    formats = {"Planned, GiB": ".2f", "Measured, GiB": ".2f", "Error, %": "+.0f"}
    return Table(rows, formats, ["Planned, GiB"], missed)
