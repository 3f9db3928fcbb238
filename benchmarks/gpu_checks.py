"""The checks of gpu.py. Each runs in an empty folder, and returns figures with `passed`, or why it was `skipped`."""

import argparse
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import gpu_race
import image_steps
import planned_memory
import shapes
import update_speed
from huggingface_hub import try_to_load_from_cache
from workloads import MODEL, reward

import etude
from etude.runs import checkpoints
from etude.training.state import RunState

ROOT = Path(__file__).parents[1]
PROGRESS = Path("progress.jsonl")  # What a check has found so far, for gpu.py to keep if it goes no further.
# Points of held-out accuracy, well beyond an evaluation's noise, that each recipe gains on a CPU with room to spare.
GAIN = 0.1
# The mean difference in a token's log-probability that rounding to 16 bits explains.
SAMPLER_GAP = 0.05
# A GPU leaves less to gain from sharing a picture than a CPU does.
IMAGE_SPEED = 2
TINY_RUN = {"steps": 1, "warm_start.steps": 1, "warm_start.until": None, "warm_start.cache": False}
TINY_RUN |= {"rollout.problems": 2, "rollout.max_tokens": 4, "eval.problems": 4}


@dataclass(frozen=True)
class Options:
    tiny: bool = False
    model: str | None = None
    earlier: dict = field(default_factory=dict)
    """The results of other checks on this machine, by name."""

    @property
    def pretrained(self) -> str | None:
        is_cached = isinstance(try_to_load_from_cache(MODEL, "model.safetensors"), str)
        return None if self.tiny else self.model or (MODEL if is_cached else None)


def lacking(*packages: str) -> dict | None:
    missing = [name for name in packages if not find_spec(name)]
    return {"skipped": f"not installed: {', '.join(missing)}"} if missing else None


def device_tests(options: Options) -> dict:
    files = [
        "engines/test_engine.py",
        "engines/test_triton_kernels.py",
        "engines/test_scheduler.py",
        "learner",
        *["models/test_families.py"] * (not lacking("trl")),
    ]
    return _tests(options, files)


def image_tests(options: Options) -> dict:
    """Each family's samples and gradients with images, against plain transformers."""
    return lacking("trl") or _tests(options, ["models/test_images.py"])


def image_step_against_trl(options: Options) -> dict:
    """A step on new pictures, with a random model in SmolVLM-256M's shape and its processor's default tiles."""
    if skipped := lacking("trl"):
        return skipped
    model, rows = image_steps.random_checkpoint("base", options.tiny), image_steps.random_rows(8)
    dtype, found = "float32" if options.tiny else "bfloat16", {}
    for name in ("etude", "trl"):
        side = image_steps.Side(name, {}, 1 if options.tiny else 3)
        result = shapes.apart(image_steps.time_side, side, model, rows, dtype)
        found[name] = {"seconds": statistics.median(result["seconds"]), "gib": result["gib"]}
    speed = found["trl"]["seconds"] / found["etude"]["seconds"]
    return found | {"speed": speed, "passed": speed >= IMAGE_SPEED}


def _tests(options: Options, files: list[str]) -> dict:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *(f"tests/{file}" for file in files)]
    done = subprocess.run(
        command + (["--collect-only"] if options.tiny else ["-n", "4"]),
        cwd=ROOT,
        env=os.environ | {"ETUDE_TEST_DEVICE": shapes.DEVICE},
        capture_output=True,
        text=True,
    )
    print(done.stdout, done.stderr)
    return {"passed": not done.returncode, "summary": done.stdout.strip().rpartition("\n")[2]}


def learns(options: Options, recipe: str, **settings) -> dict:
    metrics = etude.train(recipe, out="run", **settings | (TINY_RUN if options.tiny else {})).metrics
    before, *_, after = (row["eval_accuracy"] for row in metrics if "eval_accuracy" in row)
    return {"recipe": recipe, "before": before, "after": after, "passed": after >= before + GAIN}


def learning(options: Options, dtype: str = "auto") -> dict:
    if model := options.pretrained:
        return learns(options, "quickstart", model=model, optim={"dtype": dtype}) | {"model": model}
    result = learns(options, "chains", steps=100, optim={"dtype": dtype})
    return result | {"model": "tiny, since no pretrained weights are at hand"}


def learning_in_fp16(options: Options) -> dict:
    return learning(options, "float16")


def learning_with_qlora(options: Options) -> dict:
    if skipped := lacking("bitsandbytes"):
        return skipped
    if model := options.pretrained:
        return learns(options, "quickstart", model=model, **planned_memory.QLORA)
    rows = random_steps(options, **planned_memory.QLORA)
    return {"model": "random, so learning is not checked", "passed": all(row["grad_norm"] > 0 for row in rows)}


def random_steps(options: Options, shape: str = "SmolLM2-135M", **settings) -> list[dict]:
    shape = "tiny" if options.tiny else shape
    shapes.save_checkpoint(shape, "base")
    data, rollout = shapes.random_rows(shape, 8, 16), {"problems": 2, "max_tokens": 4 if options.tiny else 32}
    usual = {"model": "base", "data": data, "reward": reward, "rollout": rollout, "curriculum": "uniform"}
    return etude.train(**usual | settings, steps=2, out="run").metrics


def first_steps(options: Options) -> dict:
    """The quickest sign that sampling and the update work on this card, and agree."""
    rows = random_steps(options)
    gap = max(row["sampler_gap"] for row in rows)
    return {"sampler_gap": gap, "passed": gap < SAMPLER_GAP and all(row["grad_norm"] > 0 for row in rows)}


def sized(race: gpu_race.Race, options: Options) -> gpu_race.Race:
    return replace(race, shape="tiny", problems=2, prompt=4, limit=8) if options.tiny else race


def etude_alone(race: gpu_race.Race, options: Options) -> dict:
    with gpu_race.model_folder(race := sized(race, options)) as folder:
        result = gpu_race.time_etude(race, folder, PROGRESS)
    return result | {"passed": max(step["sampler_gap"] for step in result["steps"]) < SAMPLER_GAP}


def against_trl(race: gpu_race.Race, alone: str, sampler: str, options: Options) -> dict:
    """Etude's side is the earlier result of the check `alone`, unless there is none or it took too much memory."""
    if skipped := lacking("trl", *["vllm"] * (sampler == "vllm")):
        return skipped
    with gpu_race.model_folder(race := sized(race, options)) as folder:
        theirs, ours = gpu_race.time_trl(race, folder, sampler), options.earlier.get(alone, {})
        with PROGRESS.open("a") as lines:
            print(json.dumps({"trl": theirs}), file=lines)
        # Etude takes the memory that it finds, so to race in no more than TRL's it is left only that.
        gib = theirs["gib"] if sampler == "vllm" else math.inf
        if "gib" not in ours or ours["gib"] > gib:
            ours = gpu_race.time_etude(race, folder, PROGRESS, gib)
    return {"trl": theirs, "etude": {key: ours[key] for key in ("steps", "gib")}} | gpu_race.verdict(
        ours, theirs, sampler
    )


step = partial(etude_alone, gpu_race.FULL)
step_against_trl = partial(against_trl, gpu_race.FULL, "step", "generate")
step_against_trl_with_vllm = partial(against_trl, gpu_race.FULL, "step", "vllm")
long_step = partial(etude_alone, gpu_race.LONG)
long_step_against_trl = partial(against_trl, gpu_race.LONG, "long_step", "generate")
long_step_against_trl_with_vllm = partial(against_trl, gpu_race.LONG, "long_step", "vllm")
hybrid_against_trl = partial(against_trl, gpu_race.HYBRID, "", "generate")


def saving(options: Options) -> dict:
    """How long training waits for a checkpoint, against how long the write takes."""
    seconds = {"waited": [], "written": []}

    def timed(name, function):
        def call(*arguments):
            started, result = time.perf_counter(), function(*arguments)
            seconds[name].append(time.perf_counter() - started)
            return result

        return call

    with (
        patch.object(RunState, "save", timed("waited", RunState.save)),
        patch.object(checkpoints, "save", timed("written", checkpoints.save)),
    ):
        random_steps(options, "Qwen3-0.6B", checkpoint={"every": 1, "keep": 1})
    waited, written = (each[0] for each in seconds.values())
    return {"waited_seconds": waited, "written_seconds": written, "passed": waited < written}


def update_against_transformers(options: Options) -> dict:
    return update_speed.measure(*(("tiny", 1, 4, 2) if options.tiny else ()))


def planned_peaks(options: Options) -> dict:
    results = {}
    for name, case in planned_memory.GPU_CASES.items():
        if options.tiny:
            case = replace(case, shape="tiny", prompt=4, new=2, settings=case.settings | planned_memory.SMALL)
        skipped = lacking("bitsandbytes") if "optim.quantize" in case.settings else None
        results[name] = skipped or planned_memory.measure(case)
        print(name, results[name])
    return results | {"passed": all(result.get("passed", True) for result in results.values())}


def vllm(options: Options) -> dict:
    """ETUDE_TEST_VLLM names the command of a vLLM that has an environment of its own."""
    command = os.environ.get("ETUDE_TEST_VLLM") or (shutil.which("vllm") and "vllm serve")
    if not command:
        return {"skipped": "there is no vllm command, and ETUDE_TEST_VLLM names none"}
    # Large updates, so that stale weights would be far from the trainer's.
    engine, optim = {"use": "vllm", "command": f"{command} --enforce-eager"}, {"lora_rank": 16, "lr": 1e-3}
    gap = max(row["sampler_gap"] for row in random_steps(options, engine=engine, optim=optim, objective="rloo"))
    return {"sampler_gap": gap, "passed": gap < SAMPLER_GAP}


def curator(options: Options) -> dict:
    return learns(options, "chains-wide", curriculum="curator", steps=60, optim={"lr": 2e-4, "dtype": "auto"})


def pair(options: Options) -> dict:
    return learns(options, "chains-wide", allocation="pair", steps=60, optim={"lr": 2e-4, "dtype": "auto"})


def team(options: Options) -> dict:
    return learns(options, "plan-path-tiny", steps=60, optim={"dtype": "auto"})


def discovery_on_mjx(options: Options) -> dict:
    if skipped := lacking("jax", "mujoco") or (not shutil.which("bwrap") and {"skipped": "bubblewrap is missing"}):
        return skipped
    import jax

    if jax.default_backend() == "cpu" and not options.tiny:
        return {"skipped": "this JAX has no GPU, so the arm would not run on MJX"}
    search = {"iterations": 1, "episodes": 1} if options.tiny else {"iterations": 3, "target": 0.95}
    ppo = {"steps": 8, "envs": 2, "horizon": 2, "epochs": 1, "minibatches": 1} if options.tiny else {}
    found = etude.discover("panda", search=search | {"seeds": 1, "final_seeds": 2}, ppo=ppo, out="run")
    return {"backend": jax.default_backend(), "success": found["success"], "passed": found["success"] > 0.5}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--model")
    given = parser.parse_args()
    options = Options(given.tiny, given.model, json.loads(Path("earlier.json").read_bytes()))
    Path("result.json").write_text(json.dumps(globals()[given.check](options)))
