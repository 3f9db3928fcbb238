"""Teach SmolLM2-135M to turn a request into a function call. README.md describes the data."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import etude

# Each function's main argument, and one worked turn: a request, and the argument's value in it.
FUNCTIONS = {
    "add_to_playlist": ("playlist", "Put this song on my road trip playlist", "road trip"),
    "search_creative_work": ("object_name", "Find the novel Silent Harbor", "Silent Harbor"),
    "book_restaurant": ("restaurant_type", "Book a table for two at a bistro", "bistro"),
    "rate_book": ("rating_value", "Give this essay 4 out of 6 stars", "4"),
    "search_screening_event": ("movie_name", "When is Paper Moon showing?", "Paper Moon"),
    "play_music": ("artist", "Play something by Nina Simone", "Nina Simone"),
    "get_weather": ("city", "Will it rain in Oslo tomorrow?", "Oslo"),
}


def call(function: str, value: str) -> str:
    return f'{function}({FUNCTIONS[function][0]}="{value}")'


def conversation(request: str) -> list[dict[str, str]]:
    messages = [{"role": "system", "content": "Reply with one function call."}]
    for function, (_, example, value) in FUNCTIONS.items():
        messages += [{"role": "user", "content": example}, {"role": "assistant", "content": call(function, value)}]
    return [*messages, {"role": "user", "content": request}]


def problems(file: Path) -> list[dict[str, Any]]:
    """The requests that name their function's main argument."""
    found = []
    for number, line in enumerate(file.read_bytes().strip().splitlines(), 1):
        try:
            row = json.loads(line)
            function = row["function"]
            if value := row["arguments"].get(FUNCTIONS[function][0]):
                found.append(
                    {"prompt": conversation(row["request"]), "answer": call(function, value), "function": function}
                )
        except (ValueError, KeyError, TypeError, AttributeError):
            sys.exit(
                f"{file}, line {number} must be JSON with request, arguments and a function of: {', '.join(FUNCTIONS)}."
            )
    return found


def call_reward(completion: str, answer: str, function: str, **row: Any) -> float:
    """0.3 for the function's name, and 0.7 more for the whole call. Accuracy counts a score of 1."""
    reply = completion.strip()
    return 1.0 if reply == answer else 0.3 * reply.startswith(f"{function}(")


def settings(folder: Path, imitate: bool = False) -> dict[str, Any]:
    train = problems(folder / "snips_train.jsonl")
    task = {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data": train,
        "eval": problems(folder / "snips_test.jsonl"),
        "eval.every": 0,
        "reward": call_reward,
        "eval.reward": "call_reward",  # Its scores are graded, so accuracy must be told to count them.
        "rollout": {"max_tokens": 32},
        "optim": {"micro_batch_tokens": 2048},  # A whole step at once, so that the worked turns run once.
        "steps": 120,
    }
    return task | ({"warm_start": {"data": train, "steps": 50, "lr": 1e-4}, "steps": 0} if imitate else {})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with snips_train.jsonl and snips_test.jsonl")
    parser.add_argument("--imitate", action="store_true", help="train on the right answers, and not by reward")
    parser.add_argument("--rl-only", action="store_true", help="learn from the reward alone, with no imitation first")
    parser.add_argument("--seed", type=int, default=0, help="0 by default")
    parser.add_argument("--steps", type=int, help="120 by default")
    parser.add_argument("--out", help="the run's folder; runs/function_calls by default")
    options = parser.parse_args()
    out = options.out or "runs/function_calls" + "-imitated" * options.imitate + "-rl" * options.rl_only
    changes = {} if options.steps is None else {"steps": options.steps}
    changes |= {"imitation": False} if options.rl_only else {}
    try:
        etude.train(**settings(options.data, options.imitate) | changes, seed=options.seed, out=out)
    except FileNotFoundError as error:
        sys.exit(f"There is no {error.filename}. README.md says how to make it.")
    except (OSError, etude.EtudeError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
