"""A run that takes a moment: the tiny model, six problems, and a reward that always varies."""

import json
from pathlib import Path

from safetensors.torch import load_file

ROWS = [{"prompt": f"{digit}+1?", "answer": str(digit + 1)} for digit in range(6)]
SETTINGS = """
model = "tiny"
out = "run"
steps = 6
[data]
train = "sums.jsonl"
eval = "sums.jsonl"
[reward]
use = "scoring.py:digits"
[rollout]
problems = 3
group = 4
max_tokens = 6
[objective]
use = "rloo"
[optim]
lr = 1e-3
dtype = "float32"
[eval]
every = 2
[checkpoint]
every = 2
"""
REWARDS = """
import os, random, signal

def digits(completions, trainer_state, **_):
    print("chatter")
    chosen = os.environ.get("STOP_RANK") == os.environ.get("RANK")
    if chosen and os.environ.get("STOP_AT") == str(trainer_state.global_step):
        os.kill(os.getpid(), getattr(signal, os.environ["STOP_WITH"]))
    return [sum(map(str.isdigit, text)) / 6 + random.random() / 100 for text in completions]
"""


def lay_out():
    Path("sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    Path("scoring.py").write_text(REWARDS)
    Path("job.toml").write_text(SETTINGS)
    return "job.toml"


def outcome(folder):
    """All of a run that must not depend on interruptions."""
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    [weights] = Path(folder, "model").glob("*.safetensors")
    return (
        [{name: value for name, value in row.items() if not name.endswith("seconds")} for row in rows],
        Path(folder, "samples.jsonl").read_text(),
        {name: tensor.tolist() for name, tensor in load_file(weights).items()},
    )


def save_model(folder="base", seed=0):
    """Like the tiny model, with heads as wide as vLLM needs, and weights large enough for tokens to differ in odds."""
    import torch
    from transformers import LlamaForCausalLM

    from etude.models.tiny import tiny_config, tiny_tokenizer

    config = tiny_config()
    config.update({"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "num_hidden_layers": 2})
    config.update({"initializer_range": 0.15, "tie_word_embeddings": True})
    torch.manual_seed(seed)
    LlamaForCausalLM(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(Path(folder).absolute())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
