"""A small run with a chat template, a system prompt and a stop string, and servers of it."""

import json
import threading
from contextlib import contextmanager
from pathlib import Path

import openai
import torch
from chat_models import TAGS, byte_tokenizer
from tiny_models import make_model

import etude
from etude.jobs.talking import open_server

QUESTIONS = [f"{word} {number}?" for number, word in enumerate(["Why", "How many", "Où", "Is it", "Say", "Add"])]
TEMPLATE = TAGS + "{% if brief %}Briefly: {% endif %}"
STOPS = list("aeiou123")


def save_base(folder, context=512):
    """Its weights are large enough for each prompt to get another reply."""
    tokenizer = byte_tokenizer(TEMPLATE)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    options = {"initializer_range": 0.3, "eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": context}
    make_model(vocab_size=len(tokenizer), **options).save_pretrained(folder)
    return str(folder)


def varied(completion, **_):
    return sum(map(ord, completion)) % 7 / 7


def train(folder, prompts=QUESTIONS, **changes):
    """Its data and its reward are Python objects, which talking to it must not need."""
    rows = [prompt if isinstance(prompt, dict) else {"prompt": prompt} for prompt in prompts]
    settings = {
        "data": [{**row, "prompt": _other(row["prompt"])} for row in rows],
        "eval": rows,
        "data.system": "Be kind.",
        "data.chat_args": {"brief": True},
        "reward": varied,
        "rollout": {"problems": 2, "group": 4, "max_tokens": 12, "stop": STOPS},
        "objective": "rloo",
        "curriculum": "uniform",
        "optim": {"lr": 0.01, "dtype": "float32"},
        "checkpoint.every": 1,
        "steps": 2,
    }
    if "model" not in changes:
        settings["model"] = save_base(Path(folder) / "base")
    return etude.train(**settings | changes, out=Path(folder) / "run").path


def _other(prompt):
    return f"So: {prompt}" if isinstance(prompt, str) else [*prompt[:-1], {**prompt[-1], "content": "So?"}]


def evaluated(run):
    """The replies of the run's last evaluation."""
    return [json.loads(line)["completion"] for line in (run / "held_out.jsonl").read_text().splitlines()]


@contextmanager
def serving(path, key="", **changes):
    """Gives a client of a server that runs in other threads."""
    with open_server(path, changes, "127.0.0.1", 0, key) as server:
        (thread := threading.Thread(target=server.batcher.run)).start()
        try:
            with openai.OpenAI(base_url=server.url, api_key=key or "none", max_retries=0) as client:
                yield client
        finally:
            server.batcher.stop()
            thread.join()
