"""Runs that must come out alike in one process and in two. As a script under torchrun, it makes them all."""

import os
import sys
from unittest.mock import patch

import numpy as np

from etude import Objective, Step
from etude.teams import Environment, Outcome

QUICK = {"steps": 3, "reward": "distributed_runs:digits", "model": "base", "eval.every": 0}
PAIR = {"allocation": {"use": "two-level", "prefix": 2, "budget": 0.7, "warmup_steps": 1}, "rollout.problems": 4}
CURATOR = {"curriculum": {"use": "curator", "prior": 0, "warmup_steps": 0, "rescore": 1.0}}
TEAM = {"reward": None, "team": {"use": "distributed_runs:Relay", "policies": "per-role", "turns": 2}}
PASSES = {"objective": {"use": "dapo", "kl": 0.1}, "optim.epochs": 2, "optim.minibatches": 2}
WARM = {"warm_start": {"data": "sums.jsonl", "completion": "answer", "steps": 2, "batch": 1, "lr": 1e-3}}
IMITATING = {"reward": "exact", "objective": "auto", "imitation": {"batch": 3, "column": "answer"}, "data.eval": None}
FSDP = {"optim.parallel": "fsdp", "optim.micro_batch_tokens": 12}
USERS = {"curriculum": "mine.py:Retry", "allocation": "mine.py:DropHesitant", "objective": "distributed_runs:Annealed"}
USERS |= {"callbacks": "mine.py:Patience", "environment": {"use": "distributed_runs:Again", "turns": 2}}
IMAGES = {"model": "seeing", "data": "pictures.jsonl", "data.eval": None, "reward": "distributed_runs:varied"}
IMAGES |= {"imitation": False, "curriculum": "uniform"}
RUNS = {
    "passes": PASSES | WARM,
    "one-idle": {"reward": "distributed_runs:first_only", "rollout.problems": 6},
    "pair-curator": PAIR | CURATOR,
    "default": {"reward": "distributed_runs:first_only", "curriculum": {"warmup_steps": 0, "candidates": 4}},
    "team": TEAM | PAIR | {"optim.lora_rank": 4},
    "users": USERS,
    "distilled": {"objective": {"use": "distill", "teacher": "tiny"}, "engine.queue_depth": 1},
    "steered": {"optim.lr": "auto", "objective": "explore", "rollout.distinct": False},
    "distinct": {"objective": "explore", "rollout.temperature": 0.5, "optim.lr": "auto"},
    "imitating": IMITATING,
    "fsdp-imitating": FSDP | IMITATING,
    "fsdp-steered": FSDP | {"optim.lr": "auto"},
    "fsdp-passes": FSDP | PASSES | WARM | {"optim.gradient_checkpointing": True},
    # With the usual seed a draw falls on the edge between two tokens, where some processors round the other way.
    "fsdp-one-idle": FSDP | {"reward": "distributed_runs:first_only", "rollout.problems": 6, "seed": 1},
    "fsdp-pair-curator": FSDP | PAIR | CURATOR,
    "fsdp-team": FSDP | TEAM | {"optim.lora_rank": 4},
    "images": IMAGES | PAIR,
    "fsdp-images": FSDP | IMAGES | {"optim.freeze_vision": False, "objective.kl": 0.1},
    "vllm": PAIR | {"optim.lora_rank": 4, "engine.overlap": True},
    "fsdp-vllm": FSDP | PAIR | {"engine.overlap": True, "rollout.top_k": 8},
}


def digits(completions, log_metric, **_):
    for text in completions:
        log_metric("size", len(text))
    return [sum(int(own) for own in text if own.isdigit()) / 20 for text in completions]


def varied(completion, **_):
    return sum(map(ord, completion)) % 7 / 7


def first_only(completion, prompt, **_):
    return sum(map(ord, completion)) / 100 if prompt == "0+1?" else 0.0


def broken(completion, **_):
    return 1 / (os.environ["RANK"] == "0")


class Relay(Environment):
    roles = ("first", "second")

    def start(self, problem):
        return problem.prompt

    def prompt(self, state, role):
        return state

    def step(self, state, role, reply):
        return Outcome(state + reply[:1], team=sum(map(str.isdigit, reply)) / 6, local=len(set(reply)) / 7)


class Again:
    def step(self, reply):
        return Step(len(set(reply)) / 7, observation="?")


class Annealed(Objective):
    """Its loss depends on what only the main process has seen."""

    groups = 0

    def advantages(self, group):
        self.groups += 1
        return super().advantages(group)

    def loss(self, tokens):
        return super().loss(tokens) * self.groups

    def state(self):
        return {"groups": self.groups}


def signs_alone(rollout):
    """Rounding differs between one process and two, and a predictor that saw it would soon draw other rollouts."""
    return np.concatenate([[len(rollout.prompt)], rollout.hidden[:8] > 0])


@patch("etude.algorithms.allocation.predictor._features", signs_alone)
def train(name, out, url=None, **changes):
    import etude

    return etude.train("job.toml", **QUICK | RUNS[name] | {"out": out, "engine.url": url} | changes)


if __name__ == "__main__":
    from etude import EtudeError

    for name in RUNS:
        train(name, f"two/{name}", sys.argv[1] if "vllm" in name else None)
    train("fsdp-passes", "from-one")
    train("fsdp-passes", "to-one", steps=2)
    train("fsdp-passes", "bf16", **{"optim.dtype": "bfloat16"})
    try:
        train("passes", "broken", **{"reward": "distributed_runs:broken", "reward.check": False})
    except EtudeError as error:
        print(os.environ["RANK"], error)
