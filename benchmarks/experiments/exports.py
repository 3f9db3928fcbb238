"""Whether an export keeps what its run learned: in 16 bits, and as a GGUF file in llama.cpp."""

import shutil
import statistics
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import torch
from measuring.examples import example, example_task
from measuring.figures import difference, mean
from measuring.options import Options, cached
from measuring.results import Table
from transformers import AutoModelForCausalLM, AutoTokenizer

import etude
from etude.exporting.llama_server import SLOTS, LlamaServer
from etude.training.evaluation import interval

SCRIPT = "function_calls.train"
TYPES = {"bf16": "bfloat16", "fp16": "float16"}
# The points of accuracy by which a GGUF file at 8 bits may differ from its run.
GGUF_MARGIN = 2


def rounding(options: Options) -> Table:
    """The function-call example after 10 steps from the reward alone, rounded to 16 bits, over 3 seeds.

    The weights are rounded to the nearest, as `model.to(dtype)` does, and as `etude export` does. Each model answers
    the same 256 held-out problems. --data holds the example's files. It takes about 5 minutes of one core.
    """
    task = example_task(options, SCRIPT) | {"steps": 1 if options.tiny else 10, "checkpoint.every": 0}
    held_out = {"eval": task.pop("data.eval"), "reward": task["reward.use"], "eval.problems": 256}
    seeds = [
        cached(options.out / f"seed-{seed}.json", partial(_rounded, task | {"seed": seed}, held_out, options.out))
        for seed in options.seeds(range(3))
    ]
    untrained = task | held_out | {"optim.dtype": "float32"}
    before = cached(options.out / "before.json", lambda: 100 * etude.evaluate(**untrained)["accuracy"])
    figures = {name: mean([seed[name] for seed in seeds]) for name in seeds[0]}
    run = figures["fp32"]
    rows = [
        {"Weights": name, "Accuracy": figure, "Against fp32": difference(figure, run)}
        | {"Gain kept, %": 100 * (figure["mean"] - before) / (run["mean"] - before) if run["mean"] > before else None}
        for name, figure in figures.items()
    ]
    return Table([{"Weights": "Untrained", "Accuracy": before}, *rows], {"Against fp32": "+.1f", "Gain kept, %": ".0f"})


def _rounded(task: dict, held_out: dict, out: Path) -> dict[str, float]:
    run = etude.train(**task, out=out / f"seed-{task['seed']}")

    def accuracy(folder: Path, dtype: str) -> float:
        computes_in = "auto" if dtype == "bfloat16" else "float32"  # A CPU is slow in fp16.
        return 100 * etude.evaluate(run.path, model=folder, optim={"dtype": computes_in}, **held_out)["accuracy"]

    figures = {"fp32": accuracy(run.model, "float32")}
    for name, dtype in TYPES.items():
        nearest = run.path / f"nearest-{name}"
        AutoModelForCausalLM.from_pretrained(run.model).to(getattr(torch, dtype)).save_pretrained(nearest)
        AutoTokenizer.from_pretrained(run.model).save_pretrained(nearest)
        figures[f"{name}, to the nearest"] = accuracy(nearest, dtype)
        figures[f"{name}, by `etude export`"] = accuracy(
            etude.export(run.path, run.path / name, dtype, check=False), dtype
        )
    shutil.rmtree(run.path)
    return figures


def gguf(options: Options) -> Table:
    """The function-call example after 30 steps on the defaults, as a GGUF file at 8 bits, against the run.

    llama.cpp's chat API is sent each held-out request alone, with no system prompt, worked turns or sampling settings.
    It needs llama.cpp, and --data holds the example's files. It takes about 7 minutes of one core. The target is
    missed if the accuracies differ by over 2 points.
    """
    task = example(SCRIPT).settings(options.data) | {"steps": 1 if options.tiny else 30, "eval.at_start": False}
    rows = task["eval"] = task["eval"][: 8 if options.tiny else None]
    run = etude.train(**task, out=options.out / "run")
    if not (folder := options.out / "q8_0").exists():
        etude.export(run.path, folder, format="gguf", quantize="q8_0", check=False)
    right = cached(options.out / "right.json", partial(_served, folder, rows))
    last, ours = run.metrics[-1], 100 * statistics.fmean(right)
    theirs = 100 * last["eval_accuracy"]
    figures = {"The run": (theirs, last["eval_pass@1_interval"]), "`q8_0` in llama.cpp": (ours, interval(right, 1))}
    table = [
        {"Model": name, "Problems": len(rows), "Accuracy": {"mean": value, "interval": [100 * end for end in bounds]}}
        for name, (value, bounds) in figures.items()
    ]
    return Table(table, {"Problems": "d"}, missed=["within 2 points"] * (abs(ours - theirs) > GGUF_MARGIN))


def _served(folder: Path, rows: list[dict]) -> list[float]:
    """For each row, 1 if llama.cpp's reply to its last message alone is right."""
    with closing(LlamaServer(folder)) as server, ThreadPoolExecutor(SLOTS) as pool:
        server.wait_until_ready()
        bodies = [{"messages": row["prompt"][-1:], "max_tokens": 32} for row in rows]
        replies = pool.map(partial(server.request, "/v1/chat/completions"), bodies)
        texts = [reply["choices"][0]["message"]["content"] for reply in replies]
    return [float(text.strip() == row["answer"]) for text, row in zip(texts, rows, strict=True)]
