"""Check Etude's correctness, memory and speed on a GPU. It downloads nothing, and adds each result to one JSON file.

Parts run in the order given, or all of them, most valuable first. Exits with 1 if a check fails.
"""

import argparse
import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

PART_SECONDS = 530
PARTS = {
    "speed": ("first_steps", "step", "update_against_transformers", "saving"),
    "vllm-race": ("step_against_trl_with_vllm",),
    "race": ("step_against_trl",),
    "learning": ("device_tests", "learning"),
    "images": ("image_tests", "image_step_against_trl"),
    "long": ("long_step",),
    "long-race": ("long_step_against_trl",),
    "long-vllm-race": ("long_step_against_trl_with_vllm",),
    "memory": ("planned_peaks", "learning_in_fp16", "learning_with_qlora"),
    "methods": ("hybrid_against_trl", "vllm", "curator", "pair", "team"),
    "discovery": ("discovery_on_mjx",),
}
CHECKS = Path(__file__).with_name("gpu_checks.py")


def run_check(name: str, seconds: float, flags: list[str], earlier: dict) -> dict:
    """In a process group of its own, so that a crash or a hang costs only this check."""
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+", errors="replace") as log:
        Path(folder, "earlier.json").write_text(json.dumps(earlier))
        child = subprocess.Popen(
            [sys.executable, CHECKS, name, *flags],
            cwd=folder,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            problem = f"exit status {child.wait(max(0, seconds))}"
        except subprocess.TimeoutExpired:
            problem = f"its part's {PART_SECONDS} seconds ran out"
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()
        result, progress = Path(folder, "result.json"), Path(folder, "progress.jsonl")
        lines = progress.read_text().split("\n")[:-1] if progress.exists() else []
        unfinished = {"passed": False, "error": problem, "so_far": list(map(json.loads, lines))}
        found = json.loads(result.read_bytes()) if result.exists() else unfinished
        log.seek(0)
        return found | ({"log": log.read()[-3000:]} if found.get("passed") is False else {})


def source_digest() -> str:
    """It changes with Etude's code, so that a race never takes up a figure from before an edit."""
    files = sorted(Path(find_spec("etude").origin).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:12]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}, or one check of a part")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu.json"))
    parser.add_argument("--model", help="SmolLM2-135M-Instruct's folder, if it is not in the hub's cache")
    parser.add_argument("--tiny", action="store_true", help="try the checks themselves, at a size that a CPU can run")
    options = parser.parse_args()
    choices = PARTS | {check: (check,) for checks in PARTS.values() for check in checks if check not in PARTS}
    if unknown := set(options.names) - set(choices):
        parser.error(f"'{min(unknown)}' is not one of: {', '.join(choices)}")

    import torch

    if not (torch.cuda.is_available() or options.tiny):
        sys.exit("torch finds no GPU here. With --tiny, the checks run at a small size on a CPU.")
    machine = {"device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu", "tiny": options.tiny}
    machine |= {name: version(name) for name in ("torch", "transformers", "peft")}
    machine |= {"liger": bool(find_spec("liger_kernel")), "source": source_digest()}
    flags = ["--tiny"] * options.tiny + ([f"--model={Path(options.model).absolute()}"] if options.model else [])
    results, failed = json.loads(options.out.read_bytes()) if options.out.exists() else {}, []
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for part in options.names or PARTS:
        deadline = time.monotonic() + PART_SECONDS
        for check in choices[part]:
            started = time.monotonic()
            earlier = {name: result for name, result in results.items() if result["machine"] == machine}
            result = run_check(check, deadline - started, flags, earlier)
            result |= {"seconds": round(time.monotonic() - started)}
            results[check] = result | {"machine": machine}
            options.out.write_text(json.dumps(results, indent=1))
            print(check, json.dumps(result), flush=True)
            failed += [check] * (result.get("passed") is False)
    sys.exit(f"Failed: {', '.join(failed)}. See {options.out}." if failed else 0)


if __name__ == "__main__":
    main()
